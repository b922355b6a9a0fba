"""Declaring dataclass options with their help and limits, and checking values against them."""

import dataclasses
import enum
import math
import numbers
import os
from collections.abc import Collection, Iterable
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


def option(
    default: Any,
    help: str,
    *,
    choices: Collection[Any] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
) -> Any:
    limits = {"choices": choices, "at_least": at_least, "above": above, "at_most": at_most}
    return dataclasses.field(default=default, metadata={"help": help, "limits": limits})


def kinds_of(field: "dataclasses.Field[Any]") -> list[Any]:
    """The plain types that a field takes: `list[float] | None` gives `[list, NoneType]`."""
    members = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
    return [get_origin(member) or member for member in members]


def close_match_hint(name: str, known: Iterable[str]) -> str:
    matches = get_close_matches(name, list(known), n=1, cutoff=0.75)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def check_options(options: Any) -> None:
    """Check each field that `option` declared, and store its value as a plain Python one."""
    for field in dataclasses.fields(options):
        if "limits" in field.metadata:
            setattr(options, field.name, checked_value(field, getattr(options, field.name)))


def checked_value(field: "dataclasses.Field[Any]", value: Any) -> Any:
    kinds = kinds_of(field)
    value = _plain(value, kinds)
    if not any(_is_kind(value, kind) for kind in kinds):
        expected = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        raise InputError(f"`{field.name}` must be {expected}, not {value!r}.")
    if value is not None and (rule := _broken_limit(value, **field.metadata["limits"])):
        raise InputError(f"`{field.name}` must be {rule}, not {value!r}.")
    return value


def _plain(value: Any, kinds: list[Any]) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        whole = isinstance(value, numbers.Integral) or (int in kinds and float(value).is_integer())
        return int(value) if whole else float(value)  # type: ignore[call-overload]
    return value


def _is_kind(value: Any, kind: Any) -> bool:
    if kind is float:
        return type(value) in (int, float) and not math.isnan(value)
    return type(value) is int if kind is int else isinstance(value, kind)


def _broken_limit(
    value: Any, choices: Collection[Any] | None, at_least: float | None, above: float | None, at_most: float | None
) -> str | None:
    if choices is not None and value not in choices:
        return f"one of {', '.join(map(repr, choices))}"
    if at_least is not None and value < at_least:
        return f"at least {at_least}"
    if above is not None and value <= above:
        return f"above {above}"
    if at_most is not None and value > at_most:
        return f"at most {at_most}"
    return None
