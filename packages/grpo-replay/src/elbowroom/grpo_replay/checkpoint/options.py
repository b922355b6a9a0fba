"""Which options may differ between a checkpoint's run and the run that resumes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config import GRPOConfig
from ..types import InputError

# With another value, the stored position, weights or optimiser state would mean something else.
_FIXED = (
    *("num_generations", "num_iterations", "seed", "data_seed", "shuffle_dataset", "fp8"),
    *("optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_BATCH = ("generation_batch_size", "steps_per_generation", "gradient_accumulation_steps")
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")


def options_to_store(config: GRPOConfig) -> dict[str, Any]:
    options = config.to_dict()
    return {name: options[name] for name in (*_FIXED, *_BATCH, *_SCHEDULE)}


def stored_batch_size(stored: Mapping[str, Any]) -> int:
    """Completions in one batch of all ranks."""
    return int(stored["generation_batch_size"] // stored["steps_per_generation"])


def check_options(stored: Mapping[str, Any], config: GRPOConfig, folder: Path) -> None:
    step = "a step's completions (`per_device_train_batch_size` times `gradient_accumulation_steps` times the ranks)"
    sampled = "the completions sampled at once (`generation_batch_size`, or `steps_per_generation` batches)"
    pairs = {f"`{name}`": (stored.get(name, getattr(config, name)), getattr(config, name)) for name in _FIXED}
    pairs[f"The number of {step}"] = (
        stored_batch_size(stored) * stored["gradient_accumulation_steps"],
        config.global_batch_size() * config.gradient_accumulation_steps,
    )
    pairs[f"The number of {sampled}"] = stored["generation_batch_size"], config.generation_batch_size
    for subject, (old, new) in pairs.items():
        if old != new:
            raise InputError(
                f"{subject} was {old} in the run of {folder}, and is {new} now. Set it back, or pass that folder as "
                "`model` to start anew from its weights."
            )


def changes_taken(stored: Mapping[str, Any], config: GRPOConfig) -> list[str]:
    """A sentence for each option whose new value the run goes on with."""
    present = options_to_store(config)
    changes = [
        f"`{name}` was {stored[name]}, and is {present[name]} from here on."
        for name in _SCHEDULE
        if stored.get(name, present[name]) != present[name]
    ]
    old = stored_batch_size(stored), stored["gradient_accumulation_steps"]
    new = config.global_batch_size(), config.gradient_accumulation_steps
    if old != new:
        changes.append(
            f"A step had {old[1]} batches of {old[0]} completions, and has {new[1]} of {new[0]} from here on."
        )
    return changes
