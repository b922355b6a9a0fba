"""The fastest mix of savings that fits. It sees numbers, and no tensors."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import partial
from itertools import product
from typing import NoReturn

from ..config.sizes import byte_count, size_text
from ..errors import InputError
from .footprint import gpu_fragmentation, kept_by_allocator, memory_by_phase, memory_parts
from .plan import MemoryStrategy, Plan, Workload
from .timing import step_time
from .update_footprint import MIB

_HEADROOM = 0.97  # of the budget, which a plan may fill
_DRIFT = 16 * MIB  # of the process itself, from one start to the next, or to a second try
_WORTH_FP8 = 0.85  # of the time or the budget without it


def make_plan(work: Workload) -> Plan:
    """What the config sets by hand stays. With no budget, that is all."""
    given, largest = MemoryStrategy.by_hand(work.memory), work.profile.frozen.largest
    if given.weight_budget is not None and given.weight_budget < largest:
        raise InputError(f"`weight_budget` must hold at least the largest module, which has {size_text(largest)}.")
    if work.memory.memory_budget is None:
        budget, strategy, advice = None, given, ""
    else:
        wanted = byte_count("memory_budget", work.memory.memory_budget)
        budget = min(wanted, work.device_bytes or wanted)
        cut = f"The device has only {size_text(budget)}, so that is the budget. " * (budget < wanted)
        strategy = _fastest(work, budget) or _refuse(work, budget, cut)
        advice = (cut + _advice(work, strategy, budget)).strip()
    parts = memory_parts(work, strategy)
    if not work.is_gpu and "loading" not in parts:
        kept = kept_by_allocator(work, strategy)
        parts["kept by the allocator"] = kept if budget is None else min(kept, _spare(work, strategy, budget))
    return Plan(strategy, parts, budget, advice)


def _advice(work: Workload, strategy: MemoryStrategy, budget: int) -> str:
    if (narrow := _in_fp8(work)) is None or (other := _fastest(narrow, budget)) is None:
        return ""
    is_faster = step_time(narrow, other) < _WORTH_FP8 * step_time(work, strategy)
    return "With `fp8`, which changes the numbers, more weights would stay, and a step would be faster." * is_faster


def _refuse(work: Workload, budget: int, opening: str) -> NoReturn:
    smallest, narrow = _smallest_budget(work), _in_fp8(work)
    message = f"{opening}This run does not fit in a `memory_budget` of {size_text(budget)}. "
    message += f"The smallest that would do is {size_text(smallest)}."
    if not work.profile.is_adapted:
        message += " With LoRA, gradients and optimiser state would take little, and weights could be streamed."
    elif narrow and (other := _smallest_budget(narrow)) < max(budget, _WORTH_FP8 * smallest):
        message += f" With `fp8`, which changes the numbers, it is {size_text(other)}."
    if fixed := [f"`{each.name}`" for each in fields(MemoryStrategy) if getattr(work.memory, each.name) is not None]:
        message += f" What you have set was left as it is: {', '.join(fixed)}."
    raise InputError(message)


def _in_fp8(work: Workload) -> Workload | None:
    frozen = work.profile.frozen_in_fp8
    return None if frozen is None else replace(work, profile=replace(work.profile, frozen=frozen))


def _fastest(work: Workload, budget: int) -> MemoryStrategy | None:
    fitting = (each for each in _candidates(work) if _spare(work, each, budget) >= 0)
    return min((_with_most_weights(work, each, budget) for each in fitting), key=partial(step_time, work), default=None)


def _spare(work: Workload, strategy: MemoryStrategy, budget: int) -> int:
    return int(budget * _HEADROOM) - _needed(work, strategy)


def _needed(work: Workload, strategy: MemoryStrategy) -> int:
    """A GPU's budget limits reserved memory, which is more than the tensors take."""
    phases = memory_by_phase(work, strategy).values()
    return max(sum(parts.values()) + (gpu_fragmentation(work, parts) if work.is_gpu else 0) for parts in phases)


def _with_most_weights(work: Workload, strategy: MemoryStrategy, budget: int) -> MemoryStrategy:
    if strategy.weight_budget is None or work.memory.weight_budget is not None:
        return strategy
    # Half of what the allocator would keep is left to it, as giving memory back takes time too.
    spare = _spare(work, strategy, budget) - (0 if work.is_gpu else kept_by_allocator(work, strategy) // 2)
    return replace(strategy, weight_budget=min(strategy.weight_budget + max(spare, 0), work.profile.frozen.total))


def _smallest_budget(work: Workload) -> int:
    return int(min(_needed(work, each) for each in _candidates(work)) / _HEADROOM) + _DRIFT


def _candidates(work: Workload) -> Iterator[MemoryStrategy]:
    """With the least weights that can be streamed through, or with all."""
    memory, frozen, given = work.memory, work.profile.frozen, MemoryStrategy.by_hand(work.memory)
    least, count = frozen.head + 2 * frozen.largest + MIB, memory.batches.num_generations
    may_stream = frozen.can_stream and least < frozen.total and given.weight_budget is None
    may_checkpoint = work.profile.can_checkpoint and memory.activation_checkpointing is None
    rollout_sizes = [count * prompts for prompts in _halves(work.prompts)] + _halves(count)[1:]
    for each in product(
        [given.micro_batch_size] if memory.micro_batch_size else _halves(given.micro_batch_size),
        [given.rollout_batch_size] if memory.rollout_batch_size else rollout_sizes,
        [False, True] if may_checkpoint else [given.activation_checkpointing],
        [False, True] if memory.offload_activations is None else [given.offload_activations],
        [None, least] if may_stream else [given.weight_budget],
    ):
        yield MemoryStrategy(*each)


def _halves(size: int) -> list[int]:
    return [size, *_halves(-(-size // 2))] if size > 1 else [1]
