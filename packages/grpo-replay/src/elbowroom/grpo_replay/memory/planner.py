"""Choosing the fastest memory strategy that fits a budget. The planner sees numbers, and no tensors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NoReturn

from ..config.sizes import byte_count, size_text
from ..errors import InputError
from .below import place_below
from .draft_choices import draft_choices, lacks_wanted_copy, with_draft_size
from .footprint import gpu_fragmentation, kept_by_allocator, memory_by_phase
from .plan import MemoryStrategy, Plan, Workload, halves
from .timing import step_time
from .update_footprint import MIB

_HEADROOM = 0.97  # A plan may fill this share of the budget.
_DRIFT = 16 * MIB  # The process's own size varies by this much from one start, or one try, to the next.
_WORTH_FP8 = 0.85  # FP8 is suggested if it cuts the time or the budget to this share.
# A smaller `micro_batch_size` must cut the time to this share, as the estimate leaves out its cost for short text.
_WORTH_SMALLER_BATCH = 0.85


def make_plan(workload: Workload) -> Plan:
    """Choose the options that the user has left open, and predict the peak. With no budget, only predict it.

    Raises:
        InputError: No strategy fits `memory_budget`, or `weight_budget` is smaller than the largest module.
    """
    given, largest = MemoryStrategy.from_settings(workload.settings), workload.profile.streamable.largest
    if given.weight_budget is not None and given.weight_budget < largest:
        raise InputError(f"`weight_budget` must hold at least the largest module, which has {size_text(largest)}.")
    if workload.settings.memory_budget is None:
        budget, strategy, advice = None, with_fastest_draft(workload, given), ""
    else:
        wanted = byte_count("memory_budget", workload.settings.memory_budget)
        budget = min(wanted, workload.device_bytes or wanted)
        cut = f"The device has only {size_text(budget)}, so that is the budget. " if budget < wanted else ""
        strategy = _fastest(workload, budget) or _refuse(workload, budget, cut)
        advice = (cut + _advice(workload, strategy, budget)).strip()
    parts = max(memory_by_phase(workload, strategy).values(), key=lambda parts: sum(parts.values()))
    if not workload.is_gpu and "loading" not in parts:
        kept = kept_by_allocator(workload, strategy)
        parts["kept by the allocator"] = kept if budget is None else min(kept, _spare(workload, strategy, budget))
    if shortage := _shortage_below(workload, strategy):
        raise InputError(shortage)
    host, disk = place_below(workload, strategy)
    return Plan(strategy, parts, budget, advice, workload.profile.saved.chunk, host, disk, workload.sleeping_bytes)


def with_fastest_draft(workload: Workload, strategy: MemoryStrategy) -> MemoryStrategy:
    """Choose how a strategy that was set by hand speculates."""
    choices = (with_draft_size(workload, choice) for choice in draft_choices(workload, strategy))
    return min(choices, key=partial(_rank, workload))


def _rank(workload: Workload, strategy: MemoryStrategy, penalty: float = 1) -> tuple[bool, float]:
    return lacks_wanted_copy(strategy), penalty * step_time(workload, strategy)


def _advice(workload: Workload, strategy: MemoryStrategy, budget: int) -> str:
    """Suggest `fp8` if it would make a step clearly faster within the budget."""
    in_fp8 = _in_fp8(workload)
    other = _fastest(in_fp8, budget) if in_fp8 else None
    if in_fp8 and other and step_time(in_fp8, other) < _WORTH_FP8 * step_time(workload, strategy):
        return "With `fp8`, which changes the numbers, fewer weights would be streamed, and a step would be faster."
    return ""


def _refuse(workload: Workload, budget: int, opening: str) -> NoReturn:
    """Raise an `InputError` that names the smallest budget that would do, and ways to need less."""
    smallest, in_fp8 = smallest_budget(workload), _in_fp8(workload)
    fits_device = budget >= smallest - _DRIFT
    unlimited = _fastest(replace(workload, host_bytes=None, disk_bytes=None), budget) if fits_device else None
    if unlimited and (shortage := _shortage_below(workload, unlimited)):
        raise InputError(f"{opening}This run does not fit with a `memory_budget` of {size_text(budget)}. {shortage}")
    message = f"{opening}This run does not fit in a `memory_budget` of {size_text(budget)}. "
    message += f"The smallest that would do is {size_text(smallest)}."
    if not workload.profile.is_adapted:
        if obstacle := workload.settings.streaming_obstacle:
            message += f" With {obstacle}, trainable weights and their gradients cannot leave the device."
        message += " LoRA would need less."
    elif in_fp8 and (other := smallest_budget(in_fp8)) < max(budget, _WORTH_FP8 * smallest):
        message += f" With `fp8`, which changes the numbers, it is {size_text(other)}."
    if workload.vllm_bytes:
        sleep = "" if workload.settings.vllm_enable_sleep_mode else ", or set `vllm_enable_sleep_mode`"
        message += f" vLLM takes {size_text(workload.vllm_bytes)} of that. Lower `vllm_gpu_memory_utilization`{sleep}."
    options = (
        "activation_checkpointing",
        "offload_activations",
        "weight_budget",
        "offload_optimizer",
        "speculative_tokens",
    )
    if fixed := [f"`{name}`" for name in options if getattr(workload.settings, name) is not None]:
        message += f" What you have set was left as it is: {', '.join(fixed)}."
    raise InputError(message)


def _in_fp8(workload: Workload) -> Workload | None:
    profile = workload.profile
    if profile.frozen_in_fp8 is None:
        return None
    return replace(workload, profile=replace(profile, frozen=profile.frozen_in_fp8, draft=profile.draft_in_fp8))


def _fastest(workload: Workload, budget: int) -> MemoryStrategy | None:
    """Return the fastest strategy that fits the budget, or None.

    A limit on tokens still lets many short completions into a micro-batch, and their logits can be most of the peak.
    So `micro_batch_size` is halved too, until the weights stay on the device.
    """
    best = None
    for size in _micro_batch_sizes(workload):
        found = min(_fitting(workload, budget, size), key=partial(_rank, workload), default=None)
        if found and (best is None or _rank(workload, found, 1 / _WORTH_SMALLER_BATCH) < _rank(workload, best)):
            best = found
        if best and best.weight_budget is None:
            break
    return best


def _micro_batch_sizes(workload: Workload) -> list[int]:
    return halves(MemoryStrategy.from_settings(workload.settings).micro_batch_size)


def _fitting(workload: Workload, budget: int, micro_batch_size: int) -> Iterator[MemoryStrategy]:
    """Yield the candidates that fit, each with the spare memory given to its KV cache and weights."""
    candidates = _candidates(workload, micro_batch_size)
    choices = (choice for strategy in candidates for choice in draft_choices(workload, strategy))
    fitting = (strategy for strategy in choices if _spare(workload, strategy, budget) >= 0)
    cached = (_with_most_cache(workload, strategy, budget) for strategy in fitting)
    filled = (with_draft_size(workload, _with_most_weights(workload, strategy, budget)) for strategy in cached)
    return (strategy for strategy in filled if not _shortage_below(workload, strategy))


def _shortage_below(workload: Workload, strategy: MemoryStrategy) -> str | None:
    """Say so if what the strategy offloads does not fit in host memory or on disk."""
    host, disk = (sum(parts.values()) for parts in place_below(workload, strategy))
    if workload.host_bytes is not None and host > workload.host_bytes:
        need = f"It needs {size_text(host)} of host memory, and there is {size_text(workload.host_bytes)}."
        is_only_process = workload.host_held_bytes > workload.host_bytes
        return need if is_only_process else f"{need} With an `offload_dir`, offloaded weights go to that disk instead."
    if workload.disk_bytes is not None and disk > workload.disk_bytes:
        need = (
            f"It needs {size_text(disk)} of disk for what is offloaded, and {size_text(workload.disk_bytes)} is free."
        )
        return f"{need} Free some space, or set `offload_dir` to a larger disk."
    return None


def _spare(workload: Workload, strategy: MemoryStrategy, budget: int) -> int:
    return int(budget * _HEADROOM) - _needed(workload, strategy)


def _needed(workload: Workload, strategy: MemoryStrategy, part: str = "process") -> int:
    """Return the budget for the phases that hold `part`. On a GPU that is reserved memory, which exceeds tensors'."""
    phases = (parts for parts in memory_by_phase(workload, strategy).values() if part in parts)
    return max(sum(parts.values()) + (gpu_fragmentation(workload, parts) if workload.is_gpu else 0) for parts in phases)


def _with_most_cache(workload: Workload, strategy: MemoryStrategy, budget: int) -> MemoryStrategy:
    """Give the KV cache what is spare during a rollout, up to what its rows could use."""
    if strategy.kv_cache_bytes is None:
        return strategy
    token_bytes, spare = workload.profile.token_bytes, int(budget * _HEADROOM) - _needed(workload, strategy, "KV cache")
    larger = replace(strategy, kv_cache_bytes=workload.cache_capacity(strategy).page_bytes(token_bytes) + spare)
    return replace(strategy, kv_cache_bytes=workload.cache_capacity(larger).page_bytes(token_bytes))


def _with_most_weights(workload: Workload, strategy: MemoryStrategy, budget: int) -> MemoryStrategy:
    """Raise a streaming strategy's weight budget by the memory that is spare."""
    if strategy.weight_budget is None or workload.settings.weight_budget is not None:
        return strategy
    # Half of what the allocator would keep is left to it, as giving memory back takes time too.
    spare = _spare(workload, strategy, budget) - (0 if workload.is_gpu else kept_by_allocator(workload, strategy) // 2)
    return replace(
        strategy, weight_budget=min(strategy.weight_budget + max(spare, 0), workload.profile.streamable.total)
    )


def smallest_budget(workload: Workload) -> int:
    """Return the least `memory_budget` that the planner accepts, given enough room below the device."""
    # A size of 1 is not always the leanest: a step in one micro-batch holds no earlier gradients.
    strategies = (strategy for size in _micro_batch_sizes(workload) for strategy in _candidates(workload, size))
    return int(min(_needed(workload, strategy) for strategy in strategies) / _HEADROOM) + _DRIFT


def _candidates(workload: Workload, micro_batch_size: int) -> Iterator[MemoryStrategy]:
    """Yield every allowed strategy. Each has the smallest KV cache, and all weights or the fewest that can stream."""
    settings, given = workload.settings, MemoryStrategy.from_settings(workload.settings)
    count = settings.batches.num_generations
    may_checkpoint = workload.profile.can_checkpoint and settings.activation_checkpointing is None
    rollout_sizes = [count * prompts for prompts in halves(workload.prompts)] + halves(count)[1:]
    token_limits = [workload.full_micro_batch(size)[1] for size in halves(micro_batch_size)]
    for rows, checkpoints, offloads, (weights, offloads_optimizer), *others in product(
        dict.fromkeys(min(size, given.rollout_batch_size or size) for size in rollout_sizes),
        [False, True] if may_checkpoint else [given.activation_checkpointing],
        [False, True] if settings.offload_activations is None else [given.offload_activations],
        _weight_choices(workload, given),
        dict.fromkeys(token_limits),
        [0 if workload.is_paged and not settings.use_vllm else None],  # 0 stands for one sequence.
        [True, False] if workload.uses_cpu_kernels(given) else [None],
    ):
        strategy = MemoryStrategy(micro_batch_size, rows, checkpoints, offloads, weights, *others)
        yield replace(strategy, offload_optimizer=offloads_optimizer, speculative_tokens=given.speculative_tokens)


def _weight_choices(workload: Workload, given: MemoryStrategy) -> list[tuple[int | None, bool]]:
    """Return the allowed pairs of a weight budget and whether the optimiser is offloaded."""
    settings, profile, weights = workload.settings, workload.profile, workload.profile.streamable
    choices, least = [(given.weight_budget, given.offload_optimizer)], weights.head + 2 * weights.largest + MIB
    if given.weight_budget is not None:
        return choices
    if profile.is_adapted:
        return choices + ([(least, given.offload_optimizer)] if weights.can_stream and least < weights.total else [])
    if not (given.offload_optimizer or settings.optimizer_obstacle):
        choices.append((None, True))
    if weights.can_stream and not settings.streaming_obstacle:
        choices.append((min(least, weights.total), True))
    return choices
