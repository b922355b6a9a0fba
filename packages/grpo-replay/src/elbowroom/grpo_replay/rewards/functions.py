"""Calling one reward function in TRL's convention, and naming the prompt at which it fails."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

from ..background_loop import BackgroundLoop, TimeIsUp
from ..data.rows import excerpt
from ..errors import RewardError, SignalExit

# Every reward gets these beside the data's columns. The first three are lists with one entry per completion.
COMPLETION_ARGUMENTS = ("prompts", "completions", "completion_ids")
RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")
Lists = Mapping[str, list[Any]]


@dataclass
class BatchRewards:
    """The rewards of a batch of completions, and what the reward functions logged.

    Attributes:
        by_function: For each function's name, one reward per completion.
        metrics: The values that were passed to `log_metric`, by name.
        extras: The values that were passed to `log_extra`, by column.
    """

    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def extend(self, later: "BatchRewards") -> None:
        """Append the next completions' rewards. A column that only some have logged gets None for the others."""
        count, later_count = (len(next(iter(part.by_function.values()), ())) for part in (self, later))
        for column in dict.fromkeys([*self.extras, *later.extras]):
            earlier_cells = _resized(self.extras.get(column, []), count)
            self.extras[column] = earlier_cells + _resized(later.extras.get(column, []), later_count)
        for name, rewards in later.by_function.items():
            self.by_function.setdefault(name, []).extend(rewards)
        for name, values in later.metrics.items():
            self.metrics[name].extend(values)

    def join(self, other: "BatchRewards") -> None:
        """Add another function's rewards for the same completions. If both logged a cell, keep the first value."""
        self.by_function |= other.by_function
        for name, values in other.metrics.items():
            self.metrics[name].extend(values)
        for column, cells in other.extras.items():
            pairs = zip_longest(self.extras[column], cells)
            self.extras[column] = [second if first is None else first for first, second in pairs]


class RewardFunction:
    """A user's reward function, with checks of its arguments and results. An async one runs on `loop`."""

    def __init__(self, function: Callable[..., Any], loop: BackgroundLoop) -> None:
        if not callable(function):
            raise TypeError(f"A reward must be a function, a model or a model's name, not {function!r}.")
        self.function, inner = function, without_partials(function)
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        self._loop = loop
        parameters = call_signature(function).parameters.values()
        self._takes_everything = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def names(self, parameter: str) -> bool:
        return any(p.name == parameter for p in self._named)

    def missing_arguments(self, columns: Iterable[str]) -> list[str]:
        """Return the function's required parameters that neither `columns` nor the trainer supplies."""
        given = {*columns, *COMPLETION_ARGUMENTS, *RUN_ARGUMENTS}
        return [p.name for p in self._named if p.default is p.empty and p.name not in given]

    def score(self, name: str, lists: Lists, state: Any) -> BatchRewards:
        """Score a batch, and return the rewards under `name` with whatever the function logged.

        Args:
            name: The function's unique name in this run.
            lists: The `COMPLETION_ARGUMENTS` and the data's columns, each with one entry per completion.
            state: The trainer's state.
        """
        rewards = BatchRewards()
        run = {
            "trainer_state": state,
            "log_metric": lambda name, value: rewards.metrics[name].append(float(value)),
            "log_extra": lambda column, values: rewards.extras[column].extend(values),
        }
        try:
            result = self._call(lists, run)
        except (CancelledError, TimeIsUp, SignalExit):
            raise
        except (Exception, SystemExit) as error:
            where = self._find_failure(lists, run, type(error))
            raise RewardError(f"The reward `{self.name}` raised {error!r} {where}.") from error

        expected = len(lists["prompts"])
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != expected:
            got = f"{len(values)} rewards" if isinstance(values, list | tuple) else f"{values!r:.60}, not a list,"
            raise RewardError(
                f"The reward `{self.name}` returned {got} for {expected} completions {_in_batch(lists)}. "
                "It must return one reward for each."
            )
        rewards.by_function[name] = [self._checked(value, lists, index) for index, value in enumerate(values)]
        return rewards

    def _call(self, lists: Lists, run: Mapping[str, Any]) -> Any:
        """Call the function with copies of the arguments that it accepts, and await the result if needed."""
        arguments = {name: list(v) if name == "environments" else _copied(v) for name, v in lists.items()} | dict(run)
        if not self._takes_everything:
            arguments = {p.name: arguments[p.name] for p in self._named if p.name in arguments}
        if isinstance(self.function, partial):  # A column must not replace an option that was bound.
            arguments = {k: v for k, v in arguments.items() if k not in self.function.keywords}
        result = self.function(**arguments)
        return self._loop.wait_for(result) if inspect.isawaitable(result) else result

    def _find_failure(self, lists: Lists, run: Mapping[str, Any], error_type: type) -> str:
        """Call the function on each completion alone, and describe the first that raises `error_type`."""
        for index in range(len(lists["prompts"])):
            try:
                self._call({name: values[index : index + 1] for name, values in lists.items()}, run)
            except (CancelledError, TimeIsUp, SignalExit):
                raise
            except (Exception, SystemExit) as error:
                if type(error) is error_type:
                    return _at(lists, index)
        return _in_batch(lists)

    def _checked(self, value: Any, lists: Lists, index: int) -> float | None:
        """Return one reward as a finite float or None, or raise a `RewardError` that names its completion."""
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise RewardError(
                f"The reward `{self.name}` returned {value!r:.60} {_at(lists, index)}. "
                "A reward is a finite number, or None where the function does not apply."
            )
        return number


def without_partials(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def call_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature to call a function by: its decorator's, unless that takes only `*args, **kwargs`."""
    try:
        outer = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return inspect.signature(function)
    passes_on = [p.kind.name for p in outer.parameters.values()] == ["VAR_POSITIONAL", "VAR_KEYWORD"]
    return inspect.signature(function) if passes_on else outer


def _resized(values: list[Any], count: int) -> list[Any]:
    return values[:count] + [None] * (count - len(values))


def _copied(value: Any) -> Any:
    """Copy an argument deeply, because a group's completions share one row and a reward may edit it."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()} if type(value) is dict else copy.deepcopy(value)
    if type(value) is list:
        return [_copied(item) for item in value]
    return copy.deepcopy(value) if isinstance(value, set | list | tuple) or hasattr(value, "__array__") else value


def _at(lists: Lists, index: int) -> str:
    prompt, completion = lists["prompts"][index], lists["completions"][index]
    return f"for the prompt {excerpt(prompt)} and the completion {excerpt(completion)}"


def _in_batch(lists: Lists) -> str:
    return f"in the batch that starts with the prompt {excerpt(lists['prompts'][0])}"
