"""Keeping one call's gradients apart from earlier ones, so that they can be thrown away."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Gradients:
    def __init__(self, leaves: Iterable[Tensor]) -> None:
        self.leaves: list[Tensor] = []
        self._earlier: dict[int, Tensor | None] = {}
        self.add(leaves)

    def add(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._earlier:
                self.leaves.append(leaf)
                self._earlier[id(leaf)], leaf.grad = leaf.grad, None

    def mark(self) -> list[tuple[int, int] | None]:
        """It differs once backward has added to any."""
        return [None if (grad := leaf.grad) is None else (id(grad), grad._version) for leaf in self.leaves]

    def earlier(self, leaf: Tensor) -> Tensor | None:
        return self._earlier[id(leaf)]

    def discard(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    @torch.no_grad()
    def join(self) -> None:
        """In place, so that it needs no memory, and a gradient that is a view of a bucket stays one."""
        for leaf in self.leaves:
            earlier, new = self._earlier.pop(id(leaf)), leaf.grad
            if earlier is not None and new is not None:
                earlier = new.add_(earlier) if earlier.is_sparse else earlier.add_(new)
            leaf.grad = new if earlier is None else earlier
        self.leaves = []


def parameters_behind(loss: Tensor) -> list[Tensor]:
    found: list[Tensor] = []
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                found.append(leaf)
            waiting.extend(following for following, _ in node.next_functions)
    return found
