"""Cutting generation batches into optimiser steps."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..config.settings import BatchSettings
from ..model.micro_batches import split_completions
from ..types import Group


class StepBatches:
    """The batches that wait to be trained on, in TRL's order.

    A generation batch is cut into batches, which are gone through `num_iterations` times. A step takes
    `gradient_accumulation_steps` of them, and an epoch's last step may take fewer.

    Attributes:
        steps_per_epoch: The optimiser steps in an epoch, or None for a stream.
    """

    def __init__(self, settings: BatchSettings, generations_per_epoch: int | None) -> None:
        self._settings = settings
        self._waiting: deque[list[Group]] = deque()
        self._taken = 0  # This counts the batches of the present epoch.
        self._per_epoch = self.steps_per_epoch = None
        if generations_per_epoch is not None:
            self._per_epoch = generations_per_epoch * settings.steps_per_generation * settings.num_iterations
            self.steps_per_epoch = math.ceil(self._per_epoch / settings.gradient_accumulation_steps)

    def has_step(self) -> bool:
        return len(self._waiting) >= self._next_step_size()

    def add(self, groups: Sequence[Group]) -> None:
        self._waiting.extend(
            split_completions(groups, self._settings.global_batch_size) * self._settings.num_iterations
        )

    def take_step(self) -> list[Group]:
        """Return the next step's groups. A group that was cut between two of its batches is joined again."""
        size = self._next_step_size()
        self._taken = 0 if self._taken + size == self._per_epoch else self._taken + size
        groups: list[Group] = []
        for group in (group for _ in range(size) for group in self._waiting.popleft()):
            if groups and (groups[-1].prompt, groups[-1].replayed) == (group.prompt, group.replayed):
                groups[-1] = groups[-1].with_completions(groups[-1].completions + group.completions)
            else:
                groups.append(group)
        return groups

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": list(self._waiting), "batches_taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The stored batches may have another size, so they are cut again."""
        groups = [group for batch in state["waiting"] for group in batch]
        self._waiting, self._taken = (
            deque(split_completions(groups, self._settings.global_batch_size)),
            state["batches_taken"],
        )

    def _next_step_size(self) -> int:
        size = self._settings.gradient_accumulation_steps
        return size if self._per_epoch is None else min(size, self._per_epoch - self._taken)
