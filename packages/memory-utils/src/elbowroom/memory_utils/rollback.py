"""Taking back the gradients of a try, whose code may also step an optimiser or clear them."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook


class Rollback:
    """It copies only a gradient that was there before the try, and only once the try is about to add to it."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._versions = [(each, each._version) for each in parameters]
        self._earlier: dict[int, Tensor | None] = {}
        self._hooks = []
        for parameter, _ in self._versions:
            if parameter.grad is None:
                self._earlier[id(parameter)] = None
            else:
                hook = partial(self._before_adding, id(parameter), weakref.ref(parameter.grad))
                self._hooks.append(parameter.register_hook(hook))
        if self._hooks:
            self._hooks.append(register_optimizer_step_post_hook(self._after_step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        self._earlier.clear()

    def undo(self) -> None:
        for parameter, version in self._versions:
            if parameter._version != version:  # a step by hand has used the earlier gradient up
                parameter.grad = None
            elif id(parameter) in self._earlier:
                parameter.grad = self._earlier[id(parameter)]

    def _before_adding(self, key: int, original: "weakref.ref[Tensor]", _: Tensor) -> None:
        """Not by `grad`, which a `MicroBatcher` may have set aside. One that was cleared is gone."""
        if key not in self._earlier:
            self._earlier[key] = None if (grad := original()) is None else grad.detach().clone()

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._earlier.update((id(each), None) for group in optimizer.param_groups for each in group["params"])
