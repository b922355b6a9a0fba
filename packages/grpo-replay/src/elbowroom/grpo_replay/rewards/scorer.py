"""Scoring a batch of completions with every reward function."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..config import GRPOConfig
from ..types import InputError, Row
from .background_loop import BackgroundLoop
from .functions import COMPLETION_ARGUMENTS, RUN_ARGUMENTS, RewardFunction

_NOT_COLUMNS = {"prompt", *COMPLETION_ARGUMENTS, *RUN_ARGUMENTS}


@dataclass
class BatchRewards:
    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    # What the functions gave to `log_metric` and to `log_extra`.
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))


class Scorer:
    def __init__(self, functions: Sequence[Callable[..., Any]], config: GRPOConfig) -> None:
        if not functions:
            raise InputError("`reward_funcs` needs at least one reward function.")
        if config.reward_weights is not None and len(config.reward_weights) != len(functions):
            raise InputError(
                f"{len(config.reward_weights)} `reward_weights` were given for {len(functions)} reward functions."
            )
        self._passes_columns = not config.remove_unused_columns
        self._columns: dict[str, None] = {}  # an ordered set
        self._loop = BackgroundLoop()
        self._functions: dict[str, RewardFunction] = {}
        for number, function in enumerate((RewardFunction(f, self._loop) for f in functions), 1):
            taken = function.name in self._functions
            self._functions[f"{function.name}_{number}" if taken else function.name] = function

    def check_arguments(self, columns: Iterable[str]) -> None:
        self._note_columns(columns)
        for name, function in self._functions.items():
            if missing := function.missing_arguments(self._columns):
                raise InputError(
                    f"The reward `{name}` needs `{missing[0]}`, which is neither a column of the data "
                    f"({', '.join(self._columns) or 'it has none but the prompt'}) nor one of "
                    f"{', '.join(COMPLETION_ARGUMENTS)}."
                )

    def score(
        self, rows: Sequence[Row], completions: Sequence[Any], token_ids: Sequence[Sequence[int]], state: Any
    ) -> BatchRewards:
        """`rows`, `completions` and `token_ids` each have an entry for each completion."""
        self._note_columns(name for row in rows for name in row)
        lists = {
            "prompts": [row["prompt"] for row in rows],
            "completions": list(completions),
            "completion_ids": [list(ids) for ids in token_ids],
            **{column: [row.get(column) for row in rows] for column in self._columns},
        }
        rewards = BatchRewards()
        run = {
            "trainer_state": state,
            "log_metric": lambda name, value: rewards.metrics[name].append(float(value)),
            "log_extra": lambda column, values: rewards.extras[column].extend(values),
        }
        rewards.by_function = self._call_all(lists, run)
        return rewards

    def _note_columns(self, names: Iterable[str]) -> None:
        """Rewards get every column seen so far, with None where a row lacks it."""
        if self._passes_columns:
            self._columns.update((name, None) for name in names if name not in _NOT_COLUMNS)

    def _call_all(self, lists: Mapping[str, list[Any]], run: Mapping[str, Any]) -> dict[str, list[float | None]]:
        """Async functions run together on a loop of ours. Plain ones run meanwhile in the caller's thread,
        where they may use signals, as maths checkers do for their time limits.
        """
        with ThreadPoolExecutor(len(self._functions)) as waiters:
            pending = {
                name: waiters.submit(function.score, lists, run)
                for name, function in self._functions.items()
                if function.is_async
            }
            try:
                done = {name: f.score(lists, run) for name, f in self._functions.items() if name not in pending}
                return {name: done[name] if name in done else pending[name].result() for name in self._functions}
            finally:
                self._loop.cancel_all()  # after an error or Ctrl-C, so that the waiters end
