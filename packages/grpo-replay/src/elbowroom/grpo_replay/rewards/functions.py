"""Calling one reward function in TRL's convention, and naming it with its prompt when it misbehaves."""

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
from ..data.prompts import excerpt
from ..errors import RewardError, SignalExit

# Given to every reward beside the data's columns: lists with an entry for each completion, then the rest.
COMPLETION_ARGUMENTS = ("prompts", "completions", "completion_ids")
RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


@dataclass
class BatchRewards:
    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    # What the functions gave to `log_metric` and to `log_extra`.
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def run_arguments(self, state: Any) -> dict[str, Any]:
        return {
            "trainer_state": state,
            "log_metric": lambda name, value: self.metrics[name].append(float(value)),
            "log_extra": lambda column, values: self.extras[column].extend(values),
        }

    def extend(self, later: "BatchRewards") -> None:
        """Append the next completions' rewards. A column that only some have logged gets None for the others."""
        count, later_count = self._count, later._count
        for column in dict.fromkeys([*self.extras, *later.extras]):
            own, others = self.extras.get(column, []), later.extras.get(column, [])
            self.extras[column] = _resized(own, count) + _resized(others, later_count)
        for part in ("by_function", "metrics"):
            for name, values in getattr(later, part).items():
                getattr(self, part).setdefault(name, []).extend(values)

    def join(self, other: "BatchRewards") -> None:
        """Add another function's rewards for the same completions. Where both fill a cell, the first stays."""
        self.by_function |= other.by_function
        for name, values in other.metrics.items():
            self.metrics[name].extend(values)
        for column, cells in other.extras.items():
            pairs = zip_longest(self.extras[column], cells)
            self.extras[column] = [second if first is None else first for first, second in pairs]

    @property
    def _count(self) -> int:
        return len(next(iter(self.by_function.values()), ()))


class RewardFunction:
    def __init__(self, function: Callable[..., Any], loop: BackgroundLoop) -> None:
        if not callable(function):
            raise TypeError(f"A reward must be a function, a model or a model's name, not {function!r}.")
        self.function = inner = function
        while isinstance(inner, partial):
            inner = inner.func
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        self._loop = loop
        parameters = own_signature(function).parameters.values()
        self._takes_everything = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def missing_arguments(self, columns: Iterable[str]) -> list[str]:
        given = {*columns, *COMPLETION_ARGUMENTS, *RUN_ARGUMENTS}
        return [p.name for p in self._named if p.default is p.empty and p.name not in given]

    def score(self, lists: Mapping[str, list[Any]], run: Mapping[str, Any]) -> list[float | None]:
        """`lists` has an entry for each completion, and `run` has the `RUN_ARGUMENTS`."""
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
        return [self._checked(value, lists, index) for index, value in enumerate(values)]

    def _call(self, lists: Mapping[str, list[Any]], run: Mapping[str, Any]) -> Any:
        arguments = {**{name: _own_copy(values) for name, values in lists.items()}, **run}
        if not self._takes_everything:
            arguments = {p.name: arguments[p.name] for p in self._named if p.name in arguments}
        if isinstance(self.function, partial):  # a column must not replace an option that was bound
            arguments = {k: v for k, v in arguments.items() if k not in self.function.keywords}
        result = self.function(**arguments)
        return self._loop.wait_for(result) if inspect.isawaitable(result) else result

    def _find_failure(self, lists: Mapping[str, list[Any]], run: Mapping[str, Any], kind: type) -> str:
        """The function took the whole batch, so the completion at fault is found by trying each alone."""
        for index in range(len(lists["prompts"])):
            try:
                self._call({name: values[index : index + 1] for name, values in lists.items()}, run)
            except (CancelledError, TimeIsUp, SignalExit):
                raise
            except (Exception, SystemExit) as error:
                if type(error) is kind:
                    return _at(lists, index)
        return _in_batch(lists)

    def _checked(self, value: Any, lists: Mapping[str, list[Any]], index: int) -> float | None:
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


def own_signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator's wrapper is what gets called, so its parameters count, unless it only passes them on."""
    try:
        own = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return inspect.signature(function)
    passes_on = [p.kind.name for p in own.parameters.values()] == ["VAR_POSITIONAL", "VAR_KEYWORD"]
    return inspect.signature(function) if passes_on else own


def _resized(values: list[Any], count: int) -> list[Any]:
    return values[:count] + [None] * (count - len(values))


def _own_copy(value: Any) -> Any:
    """A group's completions share one row, and a reward may edit what it is given."""
    if isinstance(value, dict):
        return {key: _own_copy(item) for key, item in value.items()} if type(value) is dict else copy.deepcopy(value)
    if type(value) is list:
        return [_own_copy(item) for item in value]
    return copy.deepcopy(value) if isinstance(value, set | list | tuple) or hasattr(value, "__array__") else value


def _at(lists: Mapping[str, list[Any]], index: int) -> str:
    return (
        f"for the prompt {excerpt(lists['prompts'][index])} and the completion {excerpt(lists['completions'][index])}"
    )


def _in_batch(lists: Mapping[str, list[Any]]) -> str:
    return f"in the batch that starts with the prompt {excerpt(lists['prompts'][0])}"
