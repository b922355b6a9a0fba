"""Which weights stay within a budget. It sees sizes, and no tensors."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..tiers.arena import padded

DEPTH = 4  # modules that the window should hold: the one that runs, and those on their way
CAST_DEPTH = 2  # a CPU casts a weight only when it is due, so a deeper window would lie unused
_SMALL = 2**16  # bytes. Streaming such a tensor costs time and saves nothing


class Item(NamedTuple):
    size: int
    module: int
    is_table: bool  # only looked up in, so it needs no room


class Plan(NamedTuple):
    kept: set[int]  # indices of items
    window: int


def smallest_room(items: Sequence[Item]) -> int:
    return min(sum(item.size for item in items), max((need for need, _ in _modules(items)), default=0))


def room_to_read_ahead(items: Sequence[Item]) -> int:
    """The least with which the plan has its full depth."""
    return min(forced + DEPTH * need for forced, need, _ in _choices(items))


def make_plan(items: Sequence[Item], room: int, most_depth: int = DEPTH) -> Plan:
    """`items` are in their order of use, and `room` is at least `smallest_room`."""
    if sum(item.size for item in items) <= room:
        return Plan(set(range(len(items))), 0)
    # A few huge weights, such as an output head, are better kept than given room in the window.
    for depth in range(most_depth, 0, -1):
        if fitting := [
            (depth * need, count) for forced, need, count in _choices(items) if forced + depth * need <= room
        ]:
            break
    window, count = next((choice for choice in fitting if choice[0] <= room // 8), min(fitting))
    kept = {index for _, own in _modules(items)[:count] for index in own}
    free = room - window - sum(items[index].size for index in kept)
    rest = [index for index in range(len(items)) if index not in kept]
    small = sorted((index for index in rest if items[index].size <= _SMALL), key=lambda index: items[index].size)
    large = [index for index in rest if items[index].size > _SMALL and not items[index].is_table]
    spread = _spread(items, large, free - sum(items[index].size for index in small))
    for index in [*small, *spread, *large, *rest]:
        if index not in kept and items[index].size <= free:
            kept.add(index)
            free -= items[index].size
    return Plan(kept, window + free if window else 0)


def _modules(items: Sequence[Item]) -> list[tuple[int, list[int]]]:
    """Each module's need and its items, the neediest first. An operation takes a weight, and its bias or scales."""
    members = defaultdict(list)
    for index, item in enumerate(items):
        if not item.is_table:
            members[item.module].append(index)
    needs = [(sum(sorted(padded(items[index].size) for index in own)[-2:]), own) for own in members.values()]
    return sorted(needs, key=lambda module: -module[0])


def _choices(items: Sequence[Item]) -> list[tuple[int, int, int]]:
    """For each count of the neediest modules that could stay: their bytes, the greatest need left, and that count."""
    modules = _modules(items)
    forced = accumulate((sum(items[index].size for index in own) for _, own in modules), initial=0)
    return list(zip(forced, [*(need for need, _ in modules), 0], range(len(modules) + 1), strict=True))


def _spread(items: Sequence[Item], indices: list[int], room: int) -> list[int]:
    """Evenly over the order of use, so that there is always work to hide a load behind."""
    total, credit, chosen = sum(items[index].size for index in indices), 0.0, []
    for index in indices:
        credit += items[index].size * room / total
        if credit >= items[index].size:
            chosen.append(index)
            credit -= items[index].size
    return chosen
