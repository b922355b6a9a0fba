"""Deriving a config's dependent options, and finding all those that cannot be used."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from ..errors import InputError, OptionErrors
from .launcher import world
from .limits import TOO_DEEP, check_nesting
from .optimizers import ELEMENTWISE, IN_BACKWARD, PROJECTING, WITHOUT_ARGUMENTS
from .options import Option
from .sizes import byte_count
from .trl_options import colocation_options, refusals

ASYNC_AND_SEQUENCE = "`sequence_parallel` and `async_grpo` cannot be used together. Choose one."
TRACKERS = (
    *("azure_ml", "clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "flyte", "kubeflow", "mlflow", "neptune"),
    *("swanlab", "tensorboard", "trackio", "wandb"),
)
DEFAULT_SERVER: dict[str, Any] = {"vllm_server_host": "127.0.0.1", "vllm_server_port": 8000}
TRL_CORRECTION = "sequence_mask"
# In bench_replay_share.py, whole completions' ratios did best at 65 tokens. At 300, most of their weight is lost.
_SHORT_COMPLETION = 128
METRIC_SCHEDULES = ("reduce_lr_on_plateau", "greedy")  # These follow an evaluation metric.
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
    """A number that was derived from other options. It is derived again after they change."""


class _DerivedText(str):
    """The same for an option whose value is text."""


class AdjustedBatchSize(int):
    """A batch size that was changed to hold whole groups. The `given` one is tried again after options change."""

    given: int


def scaling_name(scale_rewards: str | bool) -> str:
    return {"true": "group", "false": "none"}.get(str(scale_rewards).lower(), str(scale_rewards))


def validate(config: Any, options: dict[str, Option]) -> None:
    """Normalize and check the options of a `GRPOConfig` in place, and fill in those that follow from others."""
    derived = [name for name, value in vars(config).items() if isinstance(value, _Derived | _DerivedText)]
    vars(config).update(dict.fromkeys(derived))
    if isinstance(size := config.per_device_train_batch_size, AdjustedBatchSize):
        config.per_device_train_batch_size = size.given
    faults, invalid = refusals(vars(config)), {}
    for name, declared in options.items():
        try:
            checked = _checked(getattr(config, name), declared)
            vars(config)[name] = checked  # `setattr` would set an alias too, before the two are compared.
        except InputError as error:
            faults.append(str(error))
            invalid[name], vars(config)[name] = getattr(config, name), declared.default
    # The checks below see defaults in place of invalid values, so that they can add their own faults.
    faults += _apply_generation_kwargs(config, options)
    for step in (
        _resolve_aliases,
        _resolve_batch_sizes,
        _combinations,
        _modes,
        _vllm,
        _off_policy,
        _replay_share,
        _optimizer,
    ):
        faults += step(config)
    vars(config).update(invalid)
    if faults:
        raise OptionErrors(*faults)


def _checked(value: Any, declared: Option) -> Any:
    """Return one option's value in its normal form, or raise an `InputError`."""
    name = declared.name
    if dict in declared.types and isinstance(value, str):
        value = _from_json(value, name)
    check_nesting(value, f"`{name}`")
    if name == "trackio_static_space_id" and str(value).lower() == "false":
        return False
    if name == "optim" and value in IN_BACKWARD:
        raise InputError(f"`optim` {value!r} steps before a gradient is whole. To save memory, set `memory_budget`.")
    if name in ("vllm_api_key", "hub_token") and not isinstance(value, str | None):
        raise InputError(f"`{name}` must be text.")
    return declared.checked(_as_text(name, value))


def _from_json(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"`{name}`: {TOO_DEEP}.") from None
    except ValueError as error:
        raise InputError(f"`{name}` must be a mapping, or one in JSON: {error}.") from None
    if isinstance(value, str):
        raise InputError(f"`{name}` must be a mapping, or one in JSON, not {text}.")
    return value


def _as_text(name: str, value: Any) -> Any:
    """Turn the numbers and booleans that some text options also accept into text. Other values stay."""
    if name in ("memory_budget", "weight_budget") and value is not None:
        count = byte_count(name, value)
        return value if isinstance(value, str) else str(count)
    if name == "resume_from_checkpoint":
        resume = str(value or "false")
        return {"true": "true", "false": None}.get(resume.lower(), resume)
    if name == "fsdp":
        words = set(re.findall(r"\w+", str(value or "false").lower()))
        if not (words == {"false"} or words <= {"true", "full_shard", "auto_wrap"}):
            raise InputError(f"`fsdp` must be true or 'full_shard', not {value!r}.")
        return None if words == {"false"} else "full_shard"
    return scaling_name(value) if name == "scale_rewards" else value


def _apply_generation_kwargs(config: Any, options: dict[str, Option]) -> Iterator[str]:
    for key, value in (config.generation_kwargs or {}).items():
        if name := _GENERATION_OVERRIDES.get(key):
            try:
                setattr(config, name, options[name].checked(value))
            except InputError as error:
                yield str(error)
        elif key not in _GENERATION_EXTRAS:
            yield f"`{key}` in `generation_kwargs` is not supported. These are: {', '.join(GENERATION_KEYS)}."


def _resolve_aliases(config: Any) -> Iterator[str]:
    config.output_dir = config.output_dir or "trainer_output"
    config.model_init_kwargs = config.model_init_kwargs  # If it was JSON, this hides a token in it.
    for suffix in ("checkpointing", "checkpointing_kwargs"):
        older, newer = getattr(config, f"gradient_{suffix}"), getattr(config, f"activation_{suffix}")
        if older is not None and newer is not None and older != newer:
            yield f"`gradient_{suffix}` and `activation_{suffix}` are one option, and disagree."
        else:
            setattr(config, f"gradient_{suffix}", newer if older is None else older)  # This sets both.
    if config.vllm_importance_sampling_cap is not None:
        config.vllm_importance_sampling_clip_max = config.vllm_importance_sampling_cap
    config.do_eval |= config.eval_strategy != "no"
    if config.eval_strategy == "steps" and config.eval_steps is None:
        config.eval_steps = config.logging_steps
    if config.keeps_best_checkpoint() or config.lr_scheduler_type in METRIC_SCHEDULES:
        config.metric_for_best_model = config.metric_for_best_model or "loss"
    if config.metric_for_best_model and config.greater_is_better is None:
        config.greater_is_better = not config.metric_for_best_model.endswith("loss")
    names = [config.report_to] if isinstance(config.report_to, str) else config.report_to or []
    config.report_to = [name for name in names if name != "none"]
    for name in (name for name in config.report_to if name not in (*TRACKERS, "all")):
        yield f"`report_to` takes {', '.join(TRACKERS)}, all or none, not {name!r}."


def _resolve_batch_sizes(config: Any) -> Iterator[str]:
    total, per_generation = config.generation_batch_size, config.steps_per_generation
    in_a_step = config.global_batch_size() * config.gradient_accumulation_steps
    if total is None and per_generation is None and in_a_step % config.num_generations:
        given, group = config.per_device_train_batch_size, config.num_generations
        config.per_device_train_batch_size = AdjustedBatchSize(max(given // group, 1) * group)
        config.per_device_train_batch_size.given = given
    batch = config.global_batch_size()
    ranks = "" if batch == config.per_device_train_batch_size else ", over all ranks"
    total = total or batch * (per_generation or config.gradient_accumulation_steps)
    if total % batch:
        yield f"`generation_batch_size` ({total}) must be a multiple of `per_device_train_batch_size` ({batch}{ranks})."
    elif per_generation not in (None, total // batch):
        yield "Set `generation_batch_size` or `steps_per_generation`, not both."
    elif total % config.num_generations:
        yield (
            f"`generation_batch_size` ({total}) must be divisible by `num_generations` ({config.num_generations}). "
            f"Unless set, it is `per_device_train_batch_size` times `steps_per_generation`{ranks}."
        )
    else:
        config.generation_batch_size = config.generation_batch_size or _Derived(total)
        config.steps_per_generation = per_generation or _Derived(total // batch)


def _combinations(config: Any) -> Iterator[str]:
    if config.bf16 and config.fp16:
        yield "Set `bf16` or `fp16`, not both."
    if config.sync_ref_model and not config.beta:
        yield "`sync_ref_model` needs a reference model: set `beta` above 0."
    if config.loss_type == "dr_grpo" and config.max_completion_length is None:
        yield "The dr_grpo loss divides by `max_completion_length`, so that must be set."
    if config.entropy_coef_min > config.entropy_coef_max:
        yield "`entropy_coef_min` is above `entropy_coef_max`."
    for weight in config.reward_weights or []:
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            yield f"`reward_weights` must be finite numbers, not {weight!r}."
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if (steps := getattr(config, name)) and steps > 1 and steps % 1:
            yield f"`{name}` must be a whole number, or a share below 1, not {steps}."


def _modes(config: Any) -> Iterator[str]:
    if config.sequence_parallel and config.async_grpo:
        yield ASYNC_AND_SEQUENCE
    if config.sequence_parallel and world()[1] % config.ranks_per_sequence():
        yield f"`sequence_parallel_size` must divide the number of processes, which is {world()[1]}."
    savings = "fp8", "weight_budget", "memory_budget", "offload_optimizer"
    unshardable = {name: getattr(config, name) for name in ("async_grpo", "fp16", *savings)}
    unshardable[f"optim={config.optim!r}"] = config.optim not in ELEMENTWISE
    for name in (name for name, is_set in unshardable.items() if is_set and config.fsdp):
        yield f"`fsdp` cannot be used with `{name}`."


def _vllm(config: Any) -> Iterator[str]:
    if config.vllm_mode is None:
        names_server = any(getattr(config, name) for name in ("vllm_server_base_url", *DEFAULT_SERVER))
        config.vllm_mode = _DerivedText("colocate" if colocation_options(config) and not names_server else "server")
    config.vllm_server_host = config.vllm_server_host or _DerivedText(DEFAULT_SERVER["vllm_server_host"])
    config.vllm_server_port = config.vllm_server_port or _Derived(DEFAULT_SERVER["vllm_server_port"])
    if config.use_vllm and config.speculative_tokens:
        yield "`speculative_tokens` is for the trainer's own engine, so it cannot go with `use_vllm`."
    if config.is_colocated() and config.async_grpo:
        yield "`async_grpo` cannot go with a colocated vLLM, as they would share one device. Use `vllm_mode='server'`."
    if config.is_colocated() and config.vllm_tensor_parallel_size > 1:
        yield "`vllm_tensor_parallel_size` must be 1 for a colocated vLLM. Give a server `--tensor-parallel-size`."


def _off_policy(config: Any) -> Iterator[str]:
    if config.vllm_importance_sampling_mode is None:
        replays_long = config.replay_share and (config.max_completion_length or math.inf) > _SHORT_COMPLETION
        by_token = config.async_grpo or replays_long
        config.vllm_importance_sampling_mode = _DerivedText("probability_mask" if by_token else TRL_CORRECTION)
    if (config.vllm_importance_sampling_clip_min or 0) > (config.vllm_importance_sampling_clip_max or math.inf):
        yield "`vllm_importance_sampling_clip_min` is above `vllm_importance_sampling_clip_max`."
    is_off_policy = config.use_vllm or config.async_grpo or config.replay_share
    is_corrected = is_off_policy and config.vllm_importance_sampling_correction
    if config.loss_type == "vespo" and is_corrected and config.vllm_importance_sampling_mode.startswith("sequence"):
        yield "The vespo loss needs `vllm_importance_sampling_mode` to be 'token_truncate' or 'token_mask'."


def _replay_share(config: Any) -> Iterator[str]:
    groups, replayed = (config.generation_batch_size or 0) // config.num_generations, config.replayed_groups()
    if not (config.replay_share and groups):
        return
    if not 0 < replayed < groups:
        yield (
            f"`replay_share` needs both fresh and replayed groups in a generation batch. That has {groups}, and a "
            f"share of {config.replay_share:g} rounds to {replayed}. Raise `gradient_accumulation_steps` for more "
            "groups: a share of 0.75 needs 4."
        )
    elif 0 < config.replay_buffer_size < replayed:
        yield f"`replay_share` draws {replayed} groups at once, so `replay_buffer_size` must be 0 or at least that."
    if (steps := math.ceil(config.steps_per_generation_batch())) > config.replay_max_age:
        yield f"A generation batch lasts {steps} steps, so `replay_share` needs a `replay_max_age` of at least that."


def _optimizer(config: Any) -> Iterator[str]:
    if config.offload_optimizer and config.optim not in ELEMENTWISE:
        yield f"`offload_optimizer` is for torch's AdamW and SGD, and `optim` is {config.optim!r}."
    if config.optim_args and config.optim in WITHOUT_ARGUMENTS:
        yield f"`optim_args` would be ignored, as {config.optim!r} takes none. Remove it."
    elif config.optim_args and not re.fullmatch(r"\w+=[^,=]+(,\w+=[^,=]+)*", config.optim_args.replace(" ", "")):
        yield "`optim_args` must have the form 'name=value,name=value'."
    if bool(config.optim_target_modules) != (config.optim in PROJECTING):
        yield "`optim_target_modules` is for GaLore and APOLLO. Give it with those, and with no other `optim`."
