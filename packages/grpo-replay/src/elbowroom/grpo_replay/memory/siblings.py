"""The only place that imports elbowroom's other packages. Each is imported only if an option needs it."""

from importlib import import_module
from typing import Any

from ..errors import InputError


def import_sibling(name: str, needed_by: str) -> Any:
    """Import `elbowroom.<name>`, or raise an `InputError` that says what to install for `needed_by`."""
    try:
        return import_module(f"elbowroom.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"elbowroom.{(package := name.partition('.')[0])}":
            raise
        folder = package.replace("_", "-")
        advice = f"From a clone of elbowroom, run `pip install ./packages/{folder}`."
        raise InputError(f"{needed_by} needs elbowroom-{folder}. {advice}") from None
