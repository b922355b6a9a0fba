"""Deriving a config's dependent options, and refusing those that do not go together."""

import json
import math
import re
from typing import Any

from ..errors import InputError
from .launcher import world
from .limits import TOO_DEEP, check_nesting
from .options import Option
from .sizes import byte_count

ASYNC_AND_SEQUENCE = "`sequence_parallel` and `async_grpo` cannot be used together. Choose one."
TRACKERS = ("tensorboard", "wandb")
ELEMENTWISE_OPTIMIZERS = ("adamw_torch", "sgd")  # An `optim` that starts so can update a weight piece by piece.
# Keys of `generation_kwargs` that override an option, and those that only exist there.
_GENERATION_OVERRIDES = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_completion_length",
}
_GENERATION_EXTRAS = (
    "do_sample",
    "eos_token_id",
    "min_new_tokens",
    "pad_token_id",
    "stop",
    "stop_strings",
    "suppress_tokens",
)
GENERATION_KEYS = (*_GENERATION_OVERRIDES, *_GENERATION_EXTRAS)


class _Derived(int):
    """A value that was derived from other options. It is derived again after they change."""


def scaling_name(scale_rewards: str | bool) -> str:
    return {"true": "group", "false": "none"}.get(str(scale_rewards).lower(), str(scale_rewards))


def validate(config: Any, options: dict[str, Option]) -> None:
    """Normalize and check the options of a `GRPOConfig` in place, and fill in those that follow from others."""
    vars(config).update({name: None for name, value in vars(config).items() if isinstance(value, _Derived)})
    _parse_json_options(config, options)
    _normalize_text_options(config)
    config.scale_rewards = scaling_name(config.scale_rewards)
    vars(config).update({name: declared.checked(getattr(config, name)) for name, declared in options.items()})
    _apply_generation_kwargs(config, options)
    _resolve_aliases(config)
    _resolve_batch_sizes(config)
    _resolve_trackers(config)
    _check_combinations(config)
    _check_modes(config)


def _parse_json_options(config: Any, options: dict[str, Option]) -> None:
    for name, declared in options.items():
        if dict in declared.types and isinstance(text := getattr(config, name), str):
            try:
                setattr(config, name, json.loads(text))
            except RecursionError:
                raise InputError(f"`{name}`: {TOO_DEEP}.") from None
            except ValueError as error:
                raise InputError(f"`{name}` must be a mapping, or one in JSON: {error}.") from None
            if isinstance(getattr(config, name), str):
                raise InputError(f"`{name}` must be a mapping, or one in JSON, not {text}.")
        check_nesting(getattr(config, name), f"`{name}`")


def _normalize_text_options(config: Any) -> None:
    """Turn the numbers and booleans that some text options also accept into text."""
    for name in ("memory_budget", "weight_budget"):
        if (size := getattr(config, name)) is not None:
            count = byte_count(name, size)
            setattr(config, name, size if isinstance(size, str) else str(count))
    resume = str(config.resume_from_checkpoint or "false")
    config.resume_from_checkpoint = {"true": "true", "false": None}.get(resume.lower(), resume)
    words = set(re.findall(r"\w+", str(config.fsdp or "false").lower()))
    if not (words == {"false"} or words <= {"true", "full_shard", "auto_wrap"}):
        raise InputError(f"`fsdp` must be true or 'full_shard', not {config.fsdp!r}.")
    config.fsdp = None if words == {"false"} else "full_shard"


def _apply_generation_kwargs(config: Any, options: dict[str, Option]) -> None:
    for key, value in (config.generation_kwargs or {}).items():
        if name := _GENERATION_OVERRIDES.get(key):
            setattr(config, name, options[name].checked(value))
        elif key not in _GENERATION_EXTRAS:
            supported = ", ".join(GENERATION_KEYS)
            raise InputError(f"`{key}` in `generation_kwargs` is not supported. These are: {supported}.")


def _resolve_aliases(config: Any) -> None:
    config.output_dir = config.output_dir or "trainer_output"
    for suffix in ("checkpointing", "checkpointing_kwargs"):
        older, newer = getattr(config, f"gradient_{suffix}"), getattr(config, f"activation_{suffix}")
        if older is not None and newer is not None and older != newer:
            raise InputError(f"`gradient_{suffix}` and `activation_{suffix}` are one option, and disagree.")
        for prefix in ("gradient", "activation"):
            setattr(config, f"{prefix}_{suffix}", newer if older is None else older)
    if config.eval_strategy == "steps" and config.eval_steps is None:
        config.eval_steps = config.logging_steps
    if config.metric_for_best_model and config.greater_is_better is None:
        config.greater_is_better = not config.metric_for_best_model.endswith("loss")


def _resolve_batch_sizes(config: Any) -> None:
    batch = config.global_batch_size()
    ranks = "" if batch == config.per_device_train_batch_size else ", over all ranks"
    total = config.generation_batch_size
    if total is None:
        total = batch * (config.steps_per_generation or config.gradient_accumulation_steps)
    if total % batch:
        raise InputError(
            f"`generation_batch_size` ({total}) must be a multiple of `per_device_train_batch_size` ({batch}{ranks})."
        )
    if config.steps_per_generation not in (None, total // batch):
        raise InputError("Set `generation_batch_size` or `steps_per_generation`, not both.")
    if total % config.num_generations:
        raise InputError(
            f"`generation_batch_size` ({total}) must be divisible by `num_generations` "
            f"({config.num_generations}). Unless set, it is `per_device_train_batch_size` times "
            f"`gradient_accumulation_steps`{ranks}."
        )
    config.generation_batch_size = config.generation_batch_size or _Derived(total)
    config.steps_per_generation = config.steps_per_generation or _Derived(total // batch)


def _resolve_trackers(config: Any) -> None:
    names = [config.report_to] if isinstance(config.report_to, str) else config.report_to or []
    config.report_to = [name for name in names if name != "none"]
    for name in config.report_to:
        if name not in (*TRACKERS, "all"):
            raise InputError(f"`report_to` takes {' and '.join(TRACKERS)}, not {name!r}.")


def _check_combinations(config: Any) -> None:
    if config.bf16 and config.fp16:
        raise InputError("Set `bf16` or `fp16`, not both.")
    if config.sync_ref_model and not config.beta:
        raise InputError("`sync_ref_model` needs a reference model: set `beta` above 0.")
    if config.loss_type == "dr_grpo" and config.max_completion_length is None:
        raise InputError("The dr_grpo loss divides by `max_completion_length`, so that must be set.")
    for weight in config.reward_weights or []:
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise InputError(f"`reward_weights` must be finite numbers, not {weight!r}.")
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if (steps := getattr(config, name)) and steps > 1 and steps % 1:
            raise InputError(f"`{name}` must be a whole number, or a share below 1, not {steps}.")


def _check_modes(config: Any) -> None:
    if config.sequence_parallel and config.async_grpo:
        raise InputError(ASYNC_AND_SEQUENCE)
    if config.sequence_parallel and world()[1] % config.ranks_per_sequence():
        raise InputError(f"`sequence_parallel_size` must divide the number of processes, which is {world()[1]}.")
    if config.use_vllm and config.vllm_mode != "server":
        raise InputError("`vllm_mode` 'colocate' is not supported. Start a vLLM server, and use 'server'.")
    if (config.vllm_importance_sampling_clip_min or 0) > (config.vllm_importance_sampling_clip_max or math.inf):
        raise InputError("`vllm_importance_sampling_clip_min` is above `vllm_importance_sampling_clip_max`.")
    is_elementwise = config.optim.startswith(ELEMENTWISE_OPTIMIZERS)
    if config.offload_optimizer and not is_elementwise:
        raise InputError(f"`offload_optimizer` is for torch's AdamW and SGD, and `optim` is {config.optim!r}.")
    savings = "fp8", "weight_budget", "memory_budget", "offload_optimizer"
    unshardable = {name: getattr(config, name) for name in ("async_grpo", "fp16", *savings)}
    unshardable[f"optim={config.optim!r}"] = not is_elementwise
    for name in (name for name, is_set in unshardable.items() if is_set and config.fsdp):
        raise InputError(f"`fsdp` cannot be used with `{name}`.")
