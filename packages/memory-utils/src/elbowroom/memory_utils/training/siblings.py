"""The only place that imports elbowroom's other packages."""

from importlib import import_module
from typing import Any


def import_sibling(name: str) -> Any:
    """Import `elbowroom.<name>`, or raise an `ImportError` that says what to install."""
    try:
        return import_module(f"elbowroom.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"elbowroom.{name}":
            raise
        folder = name.replace("_", "-")
        advice = f"From a clone of elbowroom, run `pip install ./packages/{folder}`."
        raise ImportError(f"Training within a budget needs elbowroom-{folder}. {advice}") from None
