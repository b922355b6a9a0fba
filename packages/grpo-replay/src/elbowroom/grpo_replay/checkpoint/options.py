"""Which options may differ between a checkpoint's run and the run that resumes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError

# If one of these changed, the stored position, weights or optimiser state would mean something else.
_FIXED = (
    *("num_generations", "num_iterations", "seed", "data_seed", "shuffle_dataset", "fp8", "freeze_vision_tower"),
    *("optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_BATCH = ("generation_batch_size", "steps_per_generation", "gradient_accumulation_steps")
_SCHEDULE = ("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_OBJECTIVE = (
    *("loss_type", "beta", "reward_weights", "temperature", "max_completion_length", "replay_share"),
    "vllm_importance_sampling_mode",
)
STORED_OPTIONS = (*_FIXED, *_BATCH, *_SCHEDULE)  # `progress.json` records these.


def batch_size_in(options: Mapping[str, Any]) -> int:
    """Return the completions in one batch, over all ranks."""
    return int(options["generation_batch_size"] // options["steps_per_generation"])


def check_options(stored: Mapping[str, Any], present: Mapping[str, Any], folder: Path) -> None:
    """Refuse to resume if an option that the stored state depends on has changed."""
    step = "a step's completions (`per_device_train_batch_size` times `gradient_accumulation_steps` times the ranks)"
    sampled = "the completions sampled at once (`generation_batch_size`, or `steps_per_generation` batches)"
    pairs = {f"`{name}`": (stored.get(name, present[name]), present[name]) for name in _FIXED}
    pairs[f"The number of {step}"] = (
        batch_size_in(stored) * stored["gradient_accumulation_steps"],
        batch_size_in(present) * present["gradient_accumulation_steps"],
    )
    pairs[f"The number of {sampled}"] = stored["generation_batch_size"], present["generation_batch_size"]
    for subject, (old, new) in pairs.items():
        if old != new:
            raise InputError(
                f"{subject} was {old} in the run of {folder}, and is {new} now. Set it back, or pass that folder as "
                "`model` to start anew from its weights."
            )


def describe_changes(stored: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """Return a warning for each changed option whose new value the resumed run uses."""
    changes = [
        f"`{name}` was {stored[name]}, and is {present[name]} from here on."
        for name in (*_SCHEDULE, *_OBJECTIVE)
        if stored.get(name, present[name]) != present[name]
    ]
    old = batch_size_in(stored), stored["gradient_accumulation_steps"]
    new = batch_size_in(present), present["gradient_accumulation_steps"]
    if old != new:
        changes.append(
            f"A step had {old[1]} batches of {old[0]} completions, and has {new[1]} of {new[0]} from here on."
        )
    return changes
