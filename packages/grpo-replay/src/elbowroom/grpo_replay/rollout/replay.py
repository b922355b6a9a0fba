"""Replay and re-rolls: two ways to get a gradient from a batch in which some groups have equal rewards."""

import heapq
import math
import random
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from ..config.settings import ReplaySettings
from ..types import Group, Prompt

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


def replay_groups(
    groups: Sequence[Group], buffer: ReplayBuffer[Group], policy_version: int, settings: ReplaySettings
) -> list[Group]:
    """Replace the groups that give no policy gradient with stored ones, and store the rest. No group appears twice."""
    buffer.discard(lambda stored: policy_version - stored.policy_version > settings.replay_max_age)
    masks = settings.mask_truncated_completions
    has_signal = [any(c.advantage and not (masks and c.truncated) for c in group.completions) for group in groups]
    stored = buffer.sample(min(has_signal.count(False), len(buffer))) or []
    batch = []
    for group, is_useful in zip(groups, has_signal, strict=True):
        if is_useful:
            buffer.add(statistics.pstdev(group.rewards), replace(group, replayed=True))
        batch.append(stored.pop() if stored and not is_useful else group)
    return batch


class RerollQueue:
    """Prompts that no completion solved, waiting to be tried again by a later policy."""

    def __init__(self, settings: ReplaySettings) -> None:
        self._settings = settings
        self._waiting: deque[tuple[int, Prompt]] = deque()  # Each has the step at which it is due.

    def __len__(self) -> int:
        return len(self._waiting)

    def add_unsolved(self, groups: Sequence[Group]) -> None:
        for group in groups:
            unsolved = group.rewards and max(group.rewards) < self._settings.solved_reward
            if unsolved and group.prompt.rerolls < self._settings.max_rerolls:
                prompt = replace(group.prompt, rerolls=group.prompt.rerolls + 1)
                self._waiting.append((group.policy_version + self._settings.reroll_delay, prompt))

    def take_due(self, step: int, limit: int) -> list[Prompt]:
        due: list[Prompt] = []
        while self._waiting and self._waiting[0][0] <= step and len(due) < limit:
            due.append(self._waiting.popleft()[1])
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"rerolls": list(self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = deque(state["rerolls"])
