"""Declaring dataclass options with their help and limits, and checking values against them."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from .types import InputError

_KIND_NAMES = {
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
    name: str
    kinds: tuple[type, ...]  # `list[float] | None` gives (list, NoneType)
    default: Any
    help: str
    choices: Collection[Any] | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None

    def checked(self, value: Any) -> Any:
        """The value as a plain Python one."""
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
            whole = isinstance(value, numbers.Integral) or (int in self.kinds and float(value).is_integer())
            return int(value) if whole else float(value)  # type: ignore[call-overload]
        return value

    def _broken_rule(self, value: Any) -> str | None:
        if not any(_is_kind(value, kind) for kind in self.kinds):
            return " or ".join(_KIND_NAMES[kind] for kind in self.kinds)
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


class _Help(str):
    """Carries the limits too: transformers' argument parser hands every key of the metadata to argparse."""

    limits: dict[str, Any]


def option(default: Any, help: str, secret: bool = False, **limits: Any) -> Any:
    """A dataclass field. `limits` are any of `choices`, `at_least`, `above` and `at_most`."""
    text = _Help(help)
    text.limits = limits
    return dataclasses.field(default=default, repr=not secret, metadata={"help": text})


def switch(help: str) -> Any:
    """A field that is true, false or unset. transformers' argument parser takes its bare flag for true."""
    return dataclasses.field(default=None, metadata={**option(None, help).metadata, "nargs": "?", "const": True})


def options_of(owner: Any) -> dict[str, Option]:
    """The options of a dataclass whose fields `option` declared."""
    options = {}
    for field in dataclasses.fields(owner):
        annotation, text = owner.__annotations__[field.name], field.metadata["help"]
        members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        kinds = tuple(get_origin(member) or member for member in members)
        options[field.name] = Option(field.name, kinds, field.default, str(text), **text.limits)
    return options


def check_options(values: Any, options: dict[str, Option]) -> None:
    for name, declared in options.items():
        setattr(values, name, declared.checked(getattr(values, name)))


def close_match_hint(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def _is_kind(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and not math.isnan(value)
    return type(value) is int if kind is int else isinstance(value, kind)
