"""Scoring a batch of completions with every reward function."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ..background_loop import BackgroundLoop, TimeIsUp
from ..config.settings import RewardSettings
from ..data.rows import excerpt
from ..errors import InputError
from ..types import Row
from .functions import COMPLETION_ARGUMENTS, RUN_ARGUMENTS, BatchRewards, Lists, RewardFunction
from .workers import Workers

logger = logging.getLogger(__name__)

_NOT_COLUMNS = {"prompt", *COMPLETION_ARGUMENTS, *RUN_ARGUMENTS}


class Scorer:
    """Runs a trainer's reward functions: in the calling thread, on an event loop, or in worker processes.

    Args:
        functions: The user's rewards, which `reward_weights` are for.
        settings: How they are called.
        loop: The event loop of async rewards. Async tools share it, as a client belongs to one loop.
        environment_rewards: The environments' own rewards, or None if the run has no environments.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        settings: RewardSettings,
        loop: BackgroundLoop | None = None,
        environment_rewards: Sequence[Callable[..., Any]] | None = None,
    ) -> None:
        if not functions and not environment_rewards:
            raise InputError("`reward_funcs` needs at least one reward function, or an environment with `get_reward`.")
        if settings.reward_weights is not None and len(settings.reward_weights) != len(functions):
            raise InputError(
                f"{len(settings.reward_weights)} `reward_weights` were given for {len(functions)} reward functions."
            )
        self._passes_columns = not settings.remove_unused_columns
        self._columns: dict[str, None] = {}  # This is an ordered set.
        self._loop, self._has_environments = (
            loop or BackgroundLoop(settings.reward_timeout),
            environment_rewards is not None,
        )
        self._functions: dict[str, RewardFunction] = {}
        wrapped = (RewardFunction(function, self._loop) for function in (*functions, *(environment_rewards or ())))
        for number, function in enumerate(wrapped, 1):
            taken = function.name in self._functions
            self._functions[f"{function.name}_{number}" if taken else function.name] = function
        plain = {name: f.function for name, f in self._functions.items() if not (f.is_async or self._stays_here(f))}
        if plain and settings.reward_timeout and not settings.reward_num_workers:
            raise InputError(
                f"`reward_timeout` can stop `{next(iter(plain))}` only in a worker. Set `reward_num_workers`."
            )
        self._in_workers = plain if settings.reward_num_workers else {}
        self._workers = Workers(self._in_workers, settings.reward_num_workers, settings.reward_timeout)
        self._settings = settings

    @property
    def names(self) -> list[str]:
        """The rewards' names in the metrics."""
        return list(self._functions)

    def check_arguments(self, columns: Collection[str]) -> None:
        """Refuse a reward that needs a column that the data lacks. Empty `columns` are unknown, and pass."""
        self._note_columns(columns)
        for name, function in self._functions.items() if columns else ():
            if missing := function.missing_arguments([*self._columns, *["environments"] * self._has_environments]):
                raise InputError(
                    f"The reward `{name}` needs `{missing[0]}`, which is neither a column of the data "
                    f"({', '.join(self._columns) or 'it has none but the prompt'}) nor one of "
                    f"{', '.join(COMPLETION_ARGUMENTS)}."
                )

    def score(
        self,
        rows: Sequence[Row],
        completions: Sequence[Any],
        token_ids: Sequence[Sequence[int]],
        state: Any,
        from_rollout: Lists | None = None,
    ) -> BatchRewards:
        """Score completions with every function. `rows`, `completions` and `token_ids` have one entry for each.

        `from_rollout` has more keywords for the rewards, such as `environments`. They take the place of columns.
        """
        self._note_columns(name for row in rows for name in row)
        lists = {
            "prompts": [row["prompt"] for row in rows],
            "completions": list(completions),
            "completion_ids": [list(ids) for ids in token_ids],
            **{column: [row.get(column) for row in rows] for column in self._columns},
            **(from_rollout or {}),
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

    def _stays_here(self, function: RewardFunction) -> bool:
        """Tell whether a reward cannot go to a worker, as a model and the environments live in this process."""
        return hasattr(function.function, "is_model") or (self._has_environments and function.names("environments"))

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
                sent = {k: values for k, values in lists.items() if k != "environments" or not self._has_environments}
                parts = ({column: values[group] for column, values in sent.items()} for group in groups)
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
