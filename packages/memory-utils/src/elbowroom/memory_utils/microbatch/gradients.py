"""Keep the gradients of one batch apart from earlier ones, so that they can be discarded after a failure."""

from collections.abc import Iterable, MutableMapping

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..private_api import tensor_version


class GradientStash:
    """Holds the gradients that leaf tensors had before a batch, while the batch accumulates new ones in `.grad`."""

    def __init__(self) -> None:
        # The keys are weak, because a micro-batch may create large leaf tensors that must be freed with it.
        self.stashed: MutableMapping[Tensor, Tensor | None] = WeakIdKeyDictionary()

    def add(self, leaves: Iterable[Tensor]) -> None:
        """Set aside the current gradient of every leaf that is not tracked yet."""
        for leaf in leaves:
            if leaf not in self.stashed:
                self.stashed[leaf], leaf.grad = leaf.grad, None

    def fingerprint(self) -> list[tuple[int, int]]:
        """Return a value that changes whenever backward adds to the gradient of a tracked leaf."""
        return [(id(grad), tensor_version(grad)) for leaf in self.stashed if (grad := leaf.grad) is not None]

    def discard_new(self) -> None:
        """Drop the gradients that the batch has accumulated so far."""
        for leaf in self.stashed:
            leaf.grad = None

    @torch.no_grad()
    def merge(self) -> None:
        """Add the new gradients to the stashed ones, and put the sums in `.grad`.

        The addition is in place, so it needs no memory, and a gradient that is a view of a DDP bucket stays one.
        """
        for leaf, old in self.stashed.items():
            if old is not None and (new := leaf.grad) is not None:
                leaf.grad = new.add_(old) if old.is_sparse else old.add_(new)
            elif old is not None:
                leaf.grad = old
        self.stashed.clear()
