"""Replay: training on stored groups, in place of generating new ones or of those that have no signal."""

import heapq
import math
import random
import statistics
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ..config.settings import ReplaySettings
from ..types import Group, Metrics

Item = TypeVar("Item")


class ReplayBuffer(Generic[Item]):
    """A prioritized replay buffer. It keeps the items with the highest scores, and among equal scores the newest.

    Args:
        max_size: The most items to keep. With 0 or less, the buffer stays empty.
        seed: The seed for `sample`. If None, the `random` module's global generator is used.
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
        """Store an item. If the buffer is full, the item with the lowest score is dropped, which may be this one.

        Args:
            score: The item's priority, which is finite and not negative.
            data: The item.

        Raises:
            ValueError: The score is negative, infinite or NaN.
        """
        if self.max_size <= 0:
            return
        score = float(score)
        if not 0 <= score < math.inf:
            raise ValueError(f"A replay score must be finite and not negative, not {score}.")
        self._arrivals += 1
        push = heapq.heappush if len(self) < self.max_size else heapq.heappushpop
        push(self._heap, (score, self._arrivals, data))

    def sample(self, n: int) -> list[Item] | None:
        """Draw items with probability in proportion to their scores. They stay in the buffer.

        Args:
            n: How many to draw. Items repeat only if the buffer has fewer. Those of score 0 are drawn last.

        Returns:
            A list of `n` items, or None if the buffer is empty.

        Raises:
            ValueError: `n` is negative.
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
        """Drop some items.

        Args:
            condition: Takes an item, and returns whether to drop it.
        """
        self._heap = [entry for entry in self._heap if not condition(entry[2])]
        heapq.heapify(self._heap)

    def state_dict(self) -> dict[str, Any]:
        """Return the items, their scores and the random state. The items themselves are not copied."""
        rng_state = self._random and self._random.getstate()
        return {"replay": list(self._heap), "replay_arrivals": self._arrivals, "replay_random": rng_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the buffer's contents, so that it draws what the saved buffer would have drawn.

        Args:
            state: The result of `state_dict`. If it has more than `max_size` items, the lowest scores are dropped.
        """
        self._heap, self._arrivals = list(state["replay"]), state["replay_arrivals"]
        while len(self._heap) > max(self.max_size, 0):
            heapq.heappop(self._heap)
        if self._random is not None and state["replay_random"] is not None:
            self._random.setstate(state["replay_random"])


class Replay:
    """Makes batches from fresh groups and stored ones. No group appears twice in a batch.

    With `replay_share`, a generation batch is sampled whole and spread over several batches. Sampling fewer rows more
    often would save little time, as a decode step reads all the weights however few its rows are.
    """

    def __init__(self, settings: ReplaySettings, groups_per_batch: int, seed: int) -> None:
        self._settings, self._groups_per_batch = settings, groups_per_batch
        size = settings.replay_buffer_size or (sys.maxsize if settings.replayed_groups else 0)
        self._buffer: ReplayBuffer[Group] = ReplayBuffer(size, seed=seed)
        self._fresh: deque[Group] = deque()  # These have not been trained on.

    def needs_groups(self, step: int) -> bool:
        """Drop the stored groups that are too old, and return whether too few are left for the next batch."""
        self._buffer.discard(lambda stored: step - stored.policy_version > self._settings.replay_max_age)
        return len(self._fresh) < self._fresh_in_batch()

    def add(self, groups: Sequence[Group]) -> None:
        self._fresh.extend(groups)

    def take_batch(self) -> list[Group]:
        """Return the next batch, and store its fresh groups that have signal."""
        settings, fresh = self._settings, [self._fresh.popleft() for _ in range(self._fresh_in_batch())]
        has_signal = [group.has_signal(settings.mask_truncated_completions) for group in fresh]
        share = self._groups_per_batch - len(fresh)
        replaced = has_signal.count(False) if settings.replay_buffer_size else 0
        stored = self._buffer.sample(min(share + replaced, len(self._buffer))) or []
        batch = []
        for group, is_useful in zip(fresh, has_signal, strict=True):
            if is_useful:
                priority = statistics.pstdev(group.rewards) if settings.replay_buffer_size else 1.0
                self._buffer.add(priority, replace(group, replayed=True))
            batch.append(stored.pop() if len(stored) > share and not is_useful else group)
        # A generation batch may last for several steps, and each gets its share.
        for place, group in enumerate(stored):
            batch.insert((place + 1) * self._groups_per_batch // share - 1, group)
        return batch

    def metrics(self, batch: Sequence[Group]) -> Metrics:
        if not self._buffer.max_size:
            return {}
        replayed = sum(group.replayed for group in batch)
        return {"replay/replaced_groups": replayed, "replay/buffer_size": len(self._buffer)}

    def state_dict(self) -> dict[str, Any]:
        return self._buffer.state_dict() | {"fresh": list(self._fresh)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._buffer.load_state_dict(state)
        self._fresh = deque(state.get("fresh", ()))

    def _fresh_in_batch(self) -> int:
        return self._groups_per_batch - min(self._settings.replayed_groups, len(self._buffer))
