"""Changing an attribute of the user's objects for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(name: str, values: Iterable[tuple[object, Any]]) -> Iterator[None]:
    """Set the instance attribute `name` on each object to its value, and put back what was there."""
    previous = []
    try:
        for owner, value in values:
            previous.append((owner, vars(owner).get(name, _ABSENT)))
            vars(owner)[name] = value
        yield
    finally:
        for owner, value in reversed(previous):
            if value is _ABSENT:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value
