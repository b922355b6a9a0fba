"""The choice of which weights stay resident within a budget. It uses only sizes, and no tensors."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..tiers.arena import padded

DEPTH = 4  # The window should hold this many modules: the running one, and those being prefetched.
CAST_DEPTH = 2  # A CPU casts a weight only when it is needed, so a deeper window would be wasted.
SMALL = 2**16  # Streaming a tensor of this many bytes or fewer costs time and saves little.


class PlanItem(NamedTuple):
    """A weight's size in bytes, and an id of the module that uses it."""

    size: int
    module: int
    is_embedding: bool  # An embedding is read by rows, so it needs no space in the window.


class Plan(NamedTuple):
    """The items that stay resident, and the size in bytes of the window that the others stream through."""

    kept: set[int]  # These are the indices of the resident items.
    window: int


def min_budget(items: Sequence[PlanItem]) -> int:
    """Return the smallest budget that can run every module."""
    return min(sum(item.size for item in items), max((need for need, _ in _modules(items)), default=0))


def min_prefetch_budget(items: Sequence[PlanItem]) -> int:
    """Return the smallest budget whose window holds `DEPTH` modules."""
    return min(fixed + DEPTH * need for fixed, need, _ in _choices(items))


def make_plan(items: Sequence[PlanItem], budget: int, max_depth: int = DEPTH) -> Plan:
    """Divide `budget`, which is at least `min_budget`, between resident items and the window.

    `items` must be in their order of use.
    """
    if sum(item.size for item in items) <= budget:
        return Plan(set(range(len(items))), 0)
    # A few huge weights, such as an output head, are better kept resident than given space in the window.
    for depth in range(max_depth, 0, -1):
        fitting = [(depth * need, count) for fixed, need, count in _choices(items) if fixed + depth * need <= budget]
        if fitting:
            break
    window, count = next((choice for choice in fitting if choice[0] <= budget // 8), min(fitting))
    kept = {index for _, indices in _modules(items)[:count] for index in indices}
    free = budget - window - sum(items[index].size for index in kept)
    more = choose_resident(items, [index for index in range(len(items)) if index not in kept], free)
    free -= sum(items[index].size for index in more)
    return Plan(kept | more, window + free if window else 0)


def choose_resident(items: Sequence[PlanItem], indices: list[int], free: int) -> set[int]:
    """Choose among `indices` the items that get `free` bytes: small ones first, and embeddings last."""
    small = sorted((index for index in indices if items[index].size <= SMALL), key=lambda index: items[index].size)
    large = [index for index in indices if items[index].size > SMALL and not items[index].is_embedding]
    spread = _spread(items, large, free - sum(items[index].size for index in small))
    chosen = set()
    for index in [*small, *spread, *large, *indices]:
        if index not in chosen and items[index].size <= free:
            chosen.add(index)
            free -= items[index].size
    return chosen


def _modules(items: Sequence[PlanItem]) -> list[tuple[int, list[int]]]:
    """Return the window bytes that each module needs and its items' indices, from the largest need down.

    The need is the module's two largest items, because one operation takes a weight and its bias or scales.
    """
    members = defaultdict(list)
    for index, item in enumerate(items):
        if not item.is_embedding:
            members[item.module].append(index)
    needs = [(sum(sorted(padded(items[index].size) for index in group)[-2:]), group) for group in members.values()]
    return sorted(needs, key=lambda module: -module[0])


def _choices(items: Sequence[PlanItem]) -> list[tuple[int, int, int]]:
    """List the options of keeping the 0, 1, 2, ... largest modules resident.

    An option is the bytes of those modules, the largest need among the others, and the number of modules kept.
    """
    modules = _modules(items)
    fixed = accumulate((sum(items[index].size for index in indices) for _, indices in modules), initial=0)
    return list(zip(fixed, [*(need for need, _ in modules), 0], range(len(modules) + 1), strict=True))


def _spread(items: Sequence[PlanItem], indices: list[int], budget: int) -> list[int]:
    """Choose about `budget` bytes of items, evenly over the order of use, so that compute can always hide a load."""
    total, credit, chosen = sum(items[index].size for index in indices), 0.0, []
    for index in indices:
        credit += items[index].size * budget / total
        if credit >= items[index].size:
            chosen.append(index)
            credit -= items[index].size
    return chosen
