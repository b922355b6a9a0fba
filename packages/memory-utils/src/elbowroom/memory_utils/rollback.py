"""Taking back the gradients of a try, whose code may also step an optimiser or clear them."""

from collections.abc import Iterable
from functools import partial
from typing import Self

import torch
from torch import Tensor


class Rollback:
    """It copies only a gradient that was there before the try, and only once the try is about to add to it."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._versions = [(each, each._version) for each in parameters]
        self._earlier: dict[int, Tensor | None] = {}
        self._hooks = []
        for parameter, version in self._versions:
            if parameter.grad is None:
                self._earlier[id(parameter)] = None
            else:
                self._hooks.append(parameter.register_hook(partial(self._before_adding, parameter, version)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        self._earlier.clear()

    def undo(self) -> None:
        for parameter, version in self._versions:
            if parameter._version != version:  # an optimiser has used the earlier gradient up
                parameter.grad = None
            elif id(parameter) in self._earlier:
                parameter.grad = self._earlier[id(parameter)]

    def _before_adding(self, parameter: Tensor, version: int, _: Tensor) -> None:
        if parameter._version != version:
            self._earlier[id(parameter)] = None
        elif id(parameter) not in self._earlier:
            with torch.no_grad():
                self._earlier[id(parameter)] = None if parameter.grad is None else parameter.grad.clone()
