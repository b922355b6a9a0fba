"""Temporarily changing attributes of the user's objects."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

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


def in_mode(model: nn.Module, training: bool) -> AbstractContextManager[None]:
    """Put a model in training or eval mode for the length of a `with` block."""
    return overridden("training", [(module, training) for module in model.modules()])


@contextmanager
def training_without_dropout(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, apart from layers that use activation checkpointing.

    Those checkpoint only in training mode, so they stay in it, and their dropout rates are set to 0.
    """
    layers = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    with in_mode(model, False), overridden("training", [(layer, True) for layer in layers]), ExitStack() as rates:
        for layer in layers:
            for name, value in list(vars(layer).items()):
                if "drop" in name and isinstance(value, float):
                    rates.enter_context(overridden(name, [(layer, 0.0)]))
        yield
