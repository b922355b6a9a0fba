"""Declaring dataclass options with their help and limits, and checking values against them."""

import dataclasses
import enum
import inspect
import math
import numbers
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from types import MappingProxyType, NoneType, UnionType
from typing import Any, get_args, get_origin

from ..errors import InputError

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
    NoneType: "None",
}


@dataclass(frozen=True)
class Option:
    """The name, types, default, help and limits of one option."""

    name: str
    types: tuple[type, ...]  # `list[float] | None` gives (list, NoneType).
    default: Any
    help: str
    choices: Collection[Any] | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def checked(self, value: Any) -> Any:
        """Return `value` as a plain Python value, or raise an `InputError` that names the rule that it breaks."""
        value = self._plain(value)
        if rule := self._broken_rule(value):
            raise InputError(f"`{self.name}` must be {rule}, not {value!r:.200}.")
        return value

    def _plain(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            whole = isinstance(value, numbers.Integral) or (int in self.types and float(value).is_integer())
            return int(value) if whole else float(value)  # type: ignore[call-overload]
        return value

    def _broken_rule(self, value: Any) -> str | None:
        if not any(_has_type(value, expected) for expected in self.types):
            return " or ".join(_TYPE_NAMES[expected] for expected in self.types)
        if value is None:
            return None
        if self.choices is not None and value not in self.choices:
            return f"one of {', '.join(map(repr, self.choices))}"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.at_most is not None and value > self.at_most:
            return f"at most {self.at_most}"
        return None


def option(default: Any, **limits: Any) -> Any:
    """Declare a dataclass field with `limits`: any of `choices`, `at_least`, `above` and `at_most`."""
    return dataclasses.field(default=default, metadata=limits)


def options_of(owner: Any) -> dict[str, Option]:
    """Describe a dataclass's own fields. Each one's help is its entry under "Args" in the class's docstring.

    Call it once for a class. It rewrites the fields' metadata, which transformers' parser hands to argparse.
    """
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(owner) or "", re.MULTILINE)
    helps, options = {name: " ".join(text.split()) for name, text in entries}, {}
    for field in (field for field in dataclasses.fields(owner) if field.name in inspect.get_annotations(owner)):
        members = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
        types: Any = tuple(get_origin(member) or member for member in members)
        options[field.name] = Option(field.name, types, field.default, helps.get(field.name, ""), **field.metadata)
        bare_flag = {"nargs": "?", "const": True} if types == (bool, NoneType) else {}
        field.metadata = MappingProxyType({"help": options[field.name].help, **bare_flag})
    return options


def close_match_hint(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def _has_type(value: Any, expected: type) -> bool:
    if expected is float:
        return type(value) in (int, float) and not math.isnan(value)
    return type(value) is int if expected is int else isinstance(value, expected)
