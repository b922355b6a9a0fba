"""Undo the gradients of a failed attempt, which may also have stepped an optimizer or cleared gradients."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .private_api import tensor_version
from .reachable import reachable_parameters


class GradientRollback:
    """A context manager around one attempt, whose `undo` restores the gradients from before the attempt.

    It covers the parameters that can be reached from `roots`. An existing gradient is copied lazily, just before
    backward first adds to it.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._versions = [(parameter, tensor_version(parameter)) for parameter in reachable_parameters(roots)]
        self._saved: dict[int, Tensor | None] = {}
        self._hooks = []
        for parameter, _ in self._versions:
            if parameter.grad is None:
                self._saved[id(parameter)] = None
            else:
                hook = partial(self._save_gradient, id(parameter), weakref.ref(parameter.grad))
                self._hooks.append(parameter.register_hook(hook))
        if self._hooks:
            self._hooks.append(register_optimizer_step_post_hook(self._after_step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        self._saved.clear()

    def undo(self) -> None:
        """Restore the gradients from before the attempt, except those that an update has consumed."""
        for parameter, version in self._versions:
            if tensor_version(parameter) != version:  # A manual update has consumed the old gradient.
                parameter.grad = None
            elif id(parameter) in self._saved:
                parameter.grad = self._saved[id(parameter)]

    def _save_gradient(self, key: int, original: "weakref.ref[Tensor]", _: Tensor) -> None:
        """Copy a parameter's original gradient, unless the attempt has cleared it.

        The weak reference is used in place of `.grad`, because a `MicroBatcher` may have set the gradient aside.
        """
        if key not in self._saved:
            self._saved[key] = None if (grad := original()) is None else grad.detach().clone()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Forget the gradients that an optimizer step has consumed."""
        self._saved.update((id(parameter), None) for group in optimizer.param_groups for parameter in group["params"])
