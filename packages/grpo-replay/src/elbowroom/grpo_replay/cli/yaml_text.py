"""Parsing YAML with size limits, because a few lines of aliases can expand to billions of values."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..config.limits import MAX_NESTING, MAX_YAML_SIZE, MAX_YAML_VALUES, TOO_DEEP
from ..data.text import text_chunks
from ..errors import InputError

_TOO_LARGE = f"with its aliases written out, it is past the limit of {MAX_YAML_VALUES:,} values or 1 MiB"


class _Loader(yaml.SafeLoader):
    """A safe loader that parses 1e-5 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path) -> tuple[Any, Any]:
    """Return a YAML file's root node, which has each value's line and text, and its parsed values."""
    text = ""
    for chunk in text_chunks(path, str(path)):
        if len(text := text + chunk) > MAX_YAML_SIZE:
            raise InputError(f"{path} is larger than the limit of 1 MiB for a YAML file.")
    try:
        values = parse_yaml(text, str(path))
        return yaml.compose(text, yaml.SafeLoader), values
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise InputError(f"{where}: this is not valid YAML: {getattr(error, 'problem', error)}.") from None


def parse_yaml(text: str, name: str) -> Any:
    """Parse YAML text that errors call `name`. Raise `InputError` past a limit, and `YAMLError` if it is invalid."""
    _check_limits(text, name)
    try:
        return yaml.load(text, _Loader)
    except ValueError as error:  # Python cannot represent one of its dates or numbers.
        raise yaml.YAMLError(str(error)) from None


def _check_limits(text: str, name: str) -> None:
    """Refuse YAML that expands too far. Counting parser events builds no values and needs no recursion."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # Each has its values, characters and depth.
    opened: list[tuple[str | None, int, int]] = []  # Each open collection has its anchor and starting counts.
    depths = [0]  # These are the depths of what each open collection holds so far.
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        where, added = f"{name}, line {event.start_mark.line + 1}", (0, 0, 0)
        if isinstance(event, yaml.ScalarEvent):
            added = anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise InputError(f"{where}: the alias *{event.anchor} is inside its own anchor.")
            added = anchors.get(event.anchor, added)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            depths.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            added = 1, 0, depths.pop() + 1
            anchors[anchor] = values + 1 - values_before, characters - characters_before, added[2]
        values, characters, depths[-1] = values + added[0], characters + added[1], max(depths[-1], added[2])
        if len(opened) + depths[-1] > MAX_NESTING:
            raise InputError(f"{where}: {TOO_DEEP}.")
        if values > MAX_YAML_VALUES or characters > MAX_YAML_SIZE:
            raise InputError(f"{where}: {_TOO_LARGE}.")
