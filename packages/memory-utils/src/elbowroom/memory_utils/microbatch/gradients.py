"""Keeping one call's gradients apart from earlier ones, so that they can be thrown away."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Gradients:
    def __init__(self) -> None:
        self._earlier = WeakIdKeyDictionary()  # weak, as a piece may make large leaves of its own

    def add(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def mark(self) -> list[tuple[int, int]]:
        """It differs once backward has added to any."""
        return [(id(grad), grad._version) for leaf in self._earlier if (grad := leaf.grad) is not None]

    def earlier(self, leaf: Tensor) -> Tensor | None:
        found: Tensor | None = self._earlier.get(leaf)
        return found

    def discard(self) -> None:
        for leaf in self._earlier:
            leaf.grad = None

    @torch.no_grad()
    def join(self) -> None:
        """In place, so that it needs no memory, and a gradient that is a view of a bucket stays one."""
        for leaf, earlier in self._earlier.items():
            if earlier is not None and (new := leaf.grad) is not None:
                earlier = new.add_(earlier) if earlier.is_sparse else earlier.add_(new)
            if earlier is not None:
                leaf.grad = earlier
        self._earlier.clear()


def leaves_behind(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Without those inside a reentrant checkpoint, whose graph is not made yet."""
    outputs = list(outputs)
    found = [each for each in outputs if each.is_leaf]
    waiting, seen = [each.grad_fn for each in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if following := node.next_functions:
                waiting += [each for each, _ in following]
            elif (leaf := getattr(node, "variable", None)) is not None:
                found.append(leaf)
    return found
