"""Keeping the groups that taught most, to train on in the place of groups that teach nothing."""

import heapq
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from .config import GRPOConfig
from .types import Group

Item = TypeVar("Item")


class ReplayBuffer(Generic[Item]):
    """The `max_size` items with the highest scores. Among equal scores, the newest stay.

    Without a `seed`, it samples with the `random` module's own generator.
    """

    def __init__(self, max_size: int, *, seed: int | None = None) -> None:
        self.max_size = max_size
        # (score, arrival, item). Arrivals differ, so items are never compared.
        self._heap: list[tuple[float, int, Item]] = []
        self._arrivals = 0
        self._random = None if seed is None else random.Random(seed)

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, score: float, data: Item) -> None:
        if self.max_size <= 0:
            return
        score = float(score)
        if not 0 <= score < math.inf:
            raise ValueError(f"A replay score must be finite and not negative, not {score}.")
        self._arrivals += 1
        push = heapq.heappush if len(self) < self.max_size else heapq.heappushpop
        push(self._heap, (score, self._arrivals, data))

    def sample(self, n: int) -> list[Item] | None:
        """`n` items, drawn in proportion to score, or None if there are none.

        Items repeat only if there are fewer than `n`. Those of score 0 are drawn when no other is left.
        """
        if n < 0:
            raise ValueError(f"Cannot sample {n} items.")
        if not self._heap:
            return None
        source = self._random or random
        top = max(score for score, _, _ in self._heap)
        weights = [score / top if top else 1.0 for score, _, _ in self._heap]
        items = [item for _, _, item in self._heap]
        if n > len(items):
            return source.choices(items, weights, k=n)
        # Each item waits a random time at the rate of its weight: the first n are a draw without replacement.
        waits = [(weight == 0, source.expovariate(1.0) / (weight or 1.0)) for weight in weights]
        return [items[index] for index in heapq.nsmallest(n, range(len(items)), key=waits.__getitem__)]

    def discard(self, condition: Callable[[Item], bool]) -> None:
        """Drop the items for which `condition` holds."""
        self._heap = [entry for entry in self._heap if not condition(entry[2])]
        heapq.heapify(self._heap)

    def _state(self) -> tuple[list[tuple[float, int, Item]], int, Any]:
        """For a checkpoint. The order of the entries decides later draws."""
        return self._heap, self._arrivals, self._random and self._random.getstate()

    def _restore(self, entries: list[tuple[float, int, Item]], arrivals: int, chance: Any) -> None:
        self._heap, self._arrivals = entries, arrivals
        while len(self._heap) > self.max_size:
            heapq.heappop(self._heap)
        if self._random is not None:
            self._random.setstate(chance)


def has_signal(group: Group, config: GRPOConfig) -> bool:
    """Whether the policy term has any gradient in this group."""
    masks = config.mask_truncated_completions
    return any(c.advantage != 0 and not (masks and c.truncated) for c in group.completions)


def replay_groups(
    groups: Sequence[Group], buffer: ReplayBuffer[Group], policy_version: int, config: GRPOConfig
) -> list[Group]:
    """Put stored groups in the place of those with no signal, and store the rest. No group appears twice."""
    buffer.discard(lambda stored: policy_version - stored.policy_version > config.replay_max_age)
    useful = [has_signal(group, config) for group in groups]
    stored = buffer.sample(min(useful.count(False), len(buffer))) or []
    batch = []
    for group, is_useful in zip(groups, useful, strict=True):
        if is_useful:
            buffer.add(statistics.pstdev(group.rewards), replace(group, replayed=True))
        batch.append(stored.pop() if stored and not is_useful else group)
    return batch
