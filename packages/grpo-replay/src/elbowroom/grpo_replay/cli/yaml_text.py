"""YAML within limits. A few lines of aliases can stand for billions of values."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..config.limits import MAX_NESTING, MAX_YAML_SIZE, MAX_YAML_VALUES, TOO_DEEP
from ..data.text import text_chunks
from ..errors import InputError

_TOO_LARGE = f"with its aliases written out, it is past the limit of {MAX_YAML_VALUES:,} values or 1 MiB"


class _Loader(yaml.SafeLoader):
    """Takes 1e-5 for a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path) -> tuple[Any, Any]:
    """A file's root node, which has each value's line and text, and its values."""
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
    """`name` is what errors call the text. Text that is not YAML raises yaml's own error."""
    _check_limits(text, name)
    try:
        return yaml.load(text, _Loader)
    except ValueError as error:  # of a date or a number that Python cannot make
        raise yaml.YAMLError(str(error)) from None


def _check_limits(text: str, name: str) -> None:
    """It counts the parser's events, so it builds nothing and does not recurse."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # each one's values, characters and depth
    opened: list[tuple[str | None, int, int]] = []  # each open collection's anchor, and the counts at its start
    depths = [0]  # of what each open collection holds so far
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        where, own = f"{name}, line {event.start_mark.line + 1}", (0, 0, 0)
        if isinstance(event, yaml.ScalarEvent):
            own = anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _, _ in opened):
                raise InputError(f"{where}: the alias *{event.anchor} is inside its own anchor.")
            own = anchors.get(event.anchor, own)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            depths.append(0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            own = 1, 0, depths.pop() + 1
            anchors[anchor] = values + 1 - values_before, characters - characters_before, own[2]
        values, characters, depths[-1] = values + own[0], characters + own[1], max(depths[-1], own[2])
        if len(opened) + depths[-1] > MAX_NESTING:
            raise InputError(f"{where}: {TOO_DEEP}.")
        if values > MAX_YAML_VALUES or characters > MAX_YAML_SIZE:
            raise InputError(f"{where}: {_TOO_LARGE}.")
