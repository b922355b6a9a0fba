"""Scoring a batch of completions with every reward function."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ..background_loop import BackgroundLoop, TimeIsUp
from ..config.settings import RewardSettings
from ..data.prompts import excerpt
from ..errors import InputError
from ..types import Row
from .functions import COMPLETION_ARGUMENTS, RUN_ARGUMENTS, BatchRewards, Lists, RewardFunction
from .workers import Workers

logger = logging.getLogger(__name__)

_NOT_COLUMNS = {"prompt", *COMPLETION_ARGUMENTS, *RUN_ARGUMENTS}


class Scorer:
    """Runs a trainer's reward functions: in the calling thread, on an event loop, or in worker processes."""

    def __init__(self, functions: Sequence[Callable[..., Any]], settings: RewardSettings) -> None:
        if not functions:
            raise InputError("`reward_funcs` needs at least one reward function.")
        if settings.reward_weights is not None and len(settings.reward_weights) != len(functions):
            raise InputError(
                f"{len(settings.reward_weights)} `reward_weights` were given for {len(functions)} reward functions."
            )
        self._passes_columns = not settings.remove_unused_columns
        self._columns: dict[str, None] = {}  # This is an ordered set.
        self._loop = BackgroundLoop(settings.reward_timeout)
        self._functions: dict[str, RewardFunction] = {}
        for number, function in enumerate((RewardFunction(f, self._loop) for f in functions), 1):
            taken = function.name in self._functions
            self._functions[f"{function.name}_{number}" if taken else function.name] = function
        # A reward model stays on its device, in this process.
        plain = {
            n: f.function for n, f in self._functions.items() if not (f.is_async or hasattr(f.function, "is_model"))
        }
        if plain and settings.reward_timeout and not settings.reward_num_workers:
            raise InputError(
                f"`reward_timeout` can stop `{next(iter(plain))}` only in a worker. Set `reward_num_workers`."
            )
        self._in_workers = plain if settings.reward_num_workers else {}
        self._workers = Workers(self._in_workers, settings.reward_num_workers, settings.reward_timeout)
        self._settings = settings

    def check_arguments(self, columns: Collection[str]) -> None:
        """Refuse a reward that needs a column that the data lacks. Empty `columns` are unknown, and pass."""
        self._note_columns(columns)
        for name, function in self._functions.items() if columns else ():
            if missing := function.missing_arguments(self._columns):
                raise InputError(
                    f"The reward `{name}` needs `{missing[0]}`, which is neither a column of the data "
                    f"({', '.join(self._columns) or 'it has none but the prompt'}) nor one of "
                    f"{', '.join(COMPLETION_ARGUMENTS)}."
                )

    def score(
        self, rows: Sequence[Row], completions: Sequence[Any], token_ids: Sequence[Sequence[int]], state: Any
    ) -> BatchRewards:
        """Score completions with every function. `rows`, `completions` and `token_ids` have one entry for each."""
        self._note_columns(name for row in rows for name in row)
        lists = {
            "prompts": [row["prompt"] for row in rows],
            "completions": list(completions),
            "completion_ids": [list(ids) for ids in token_ids],
            **{column: [row.get(column) for row in rows] for column in self._columns},
        }
        rewards = BatchRewards()
        for parts in self._call_all(lists, _group_slices(rows), state):
            function_rewards = BatchRewards()
            for part in parts:
                function_rewards.extend(part)
            rewards.join(function_rewards)
        return rewards

    def close(self) -> None:
        """Cancel the async rewards and stop the workers. Any thread may call this."""
        self._loop.cancel_all()
        self._workers.close()

    def _note_columns(self, names: Iterable[str]) -> None:
        """Remember new column names. Rewards get every column seen so far, with None where a row lacks it."""
        if self._passes_columns:
            self._columns.update((name, None) for name in names if name not in _NOT_COLUMNS)

    def _call_all(self, lists: Lists, groups: list[slice], state: Any) -> list[list[BatchRewards]]:
        """Return each function's rewards, as consecutive parts of the batch.

        Async functions and workers run concurrently. Meanwhile, the others run in the calling thread, where they may
        use signals, as maths checkers do for their time limits.
        """
        in_worker, here = partial(self._workers.caller(), state=state), partial(self._call_here, state=state)
        jobs = {}
        with ThreadPoolExecutor(len(self._functions) + self._settings.reward_num_workers) as waiters:
            for name, function in self._functions.items():
                if function.is_async:
                    jobs[name] = [waiters.submit(self._score_part, name, lists, here)]
            for name in self._in_workers:
                parts = ({column: values[group] for column, values in lists.items()} for group in groups)
                jobs[name] = [waiters.submit(self._score_part, name, part, in_worker) for part in parts]
            try:
                done = {name: [self._score_part(name, lists, here)] for name in self._functions if name not in jobs}
                return [done.get(name) or [job.result() for job in jobs[name]] for name in self._functions]
            except BaseException:
                self.close()  # This unblocks the waiting threads.
                raise
            finally:
                self._loop.cancel_all()

    def _call_here(self, name: str, lists: Lists, state: Any) -> BatchRewards | None:
        try:
            return self._functions[name].score(name, lists, state)
        except TimeIsUp:
            return None

    def _score_part(self, name: str, lists: Lists, call: Callable[[str, Lists], BatchRewards | None]) -> BatchRewards:
        """Return the rewards from `call`. If it times out, warn and give every completion None."""
        rewards = call(name, lists)
        if is_late := rewards is None:
            logger.warning(
                "The reward `%s` passed its %g s for the prompt %s, so it gives None there.",
                *(name, self._settings.reward_timeout, excerpt(lists["prompts"][0])),
            )
        rewards = rewards or BatchRewards({name: [None] * len(lists["prompts"])})
        if self._settings.reward_timeout:
            rewards.metrics[f"rewards/{name}/timed_out"].append(float(is_late))
        return rewards


def _group_slices(rows: Sequence[Row]) -> list[slice]:
    """Return the slice of each group. A group's completions share one row object."""
    starts = [index for index in range(len(rows)) if not index or rows[index] is not rows[index - 1]]
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]
