"""Letting past rewards decide which prompts are sampled: unsolved ones again, and those with no signal less often."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..config.settings import ReplaySettings
from ..types import Group, Prompt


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


class PromptSkipper:
    """Skips rows whose groups keep having no signal, and tries each again after `skip_prompts_for` skips.

    Attributes:
        skipped: How many rows have been skipped in the run.
    """

    def __init__(self, settings: ReplaySettings) -> None:
        self._settings, self.skipped = settings, 0
        # For a row's index, this counts its groups in a row with no signal, up to the limit, and then its skips.
        self._counts: dict[int, int] = {}

    def record(self, groups: Sequence[Group]) -> None:
        settings = self._settings
        for group in groups if settings.skip_prompts_after else ():
            if (index := group.prompt.index) is None:  # An older checkpoint's prompts have no index.
                continue
            if group.has_signal(settings.mask_truncated_completions):
                self._counts.pop(index, None)
            else:
                self._counts[index] = min(self._counts.get(index, 0) + 1, settings.skip_prompts_after)

    def skips(self, index: int) -> bool:
        """Decide whether to skip the row whose turn has come. Skips are counted, so some row is always taken."""
        limit = self._settings.skip_prompts_after
        if not limit or not limit <= self._counts.get(index, 0) < limit + self._settings.skip_prompts_for:
            return False
        self._counts[index] += 1
        self.skipped += 1
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"no_signal": self._counts.copy(), "skipped": self.skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts = {int(index): count for index, count in state.get("no_signal", {}).items()}
        self.skipped = state.get("skipped", 0)
