"""A learning-rate schedule as it was before its first step, so that a resumed run can take a new one."""

import copy
import warnings
from typing import Any


class ScheduleStart:
    def __init__(self, optimizer: Any, schedule: Any) -> None:
        self._optimizer, self._schedule = optimizer, schedule
        self._state = copy.deepcopy(schedule.state_dict())
        self._rates = [
            {key: group[key] for key in ("lr", "initial_lr") if key in group} for group in optimizer.param_groups
        ]

    @property
    def peaks(self) -> list[float | None]:
        return [rates.get("initial_lr") for rates in self._rates]

    def advance_to(self, step: int) -> None:
        """Put the schedule and the optimiser's learning rates where they would be after this many steps."""
        self._schedule.load_state_dict(copy.deepcopy(self._state))
        for group, rates in zip(self._optimizer.param_groups, self._rates, strict=True):
            group.update(rates)
        with warnings.catch_warnings(action="ignore"):  # torch warns that the optimiser has taken no step.
            for _ in range(step - self._state.get("last_epoch", 0)):
                self._schedule.step()

    def __str__(self) -> str:
        """The same for two schedules that start alike."""
        return f"{type(self._schedule).__name__} {self._state}"
