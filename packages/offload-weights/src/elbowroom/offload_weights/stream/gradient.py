"""A parameter's gradient, accumulated in the tier below the device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..private_api import after_backward, backward_pass_id
from ..tiers.buffer import Buffer, pieces
from ..tiers.download import Downloader
from ..tiers.source import Source
from .mutable import MutableWeight
from .window import Window

Transform = Callable[[Tensor], Tensor]  # It is elementwise, and returns a new tensor.


class Gradient(MutableWeight):
    """A gradient that starts as zero. Scaling and zeroing are deferred to the next read, which saves a pass."""

    def __init__(self, window: Window, buffer: Buffer, name: str, downloader: Downloader) -> None:
        super().__init__(window, buffer, name)
        self._downloader, self._is_zero = downloader, True
        self._deferred: list[Transform] = []

    @property
    def source(self) -> Source:
        self._apply_deferred()
        return self._source

    def add(self, values: Tensor) -> None:
        """Add the flat tensor `values`, which is on the device. A GPU's download ends before backward does."""
        self.window.count_transfer(values.nbytes)
        self._downloader.start(values, partial(self._add_piece, self._is_zero, self._deferred))
        self._is_zero, self._deferred = False, []
        if backward_pass_id() == -1:  # The caller may change `values` next.
            self._downloader.wait()
        else:  # The last gradient is often the embedding's, and must leave before the next backward makes the head's.
            after_backward(self._downloader.wait)

    def zero(self) -> None:
        """Set every element to zero."""
        self._is_zero, self._deferred = True, []

    def transform(self, function: Transform) -> None:
        """Replace the values with `function` of them."""
        self._deferred = [*self._deferred, function]

    def read_piece(self, first: int, stop: int) -> Tensor:
        self._downloader.wait()
        return self._values(self._is_zero, self._deferred, first, stop)

    def write_piece(self, first: int, values: Tensor) -> None:
        self._apply_deferred()
        super().write_piece(first, values)

    def _values(self, is_zero: bool, deferred: list[Transform], first: int, stop: int) -> Tensor:
        values = torch.zeros(stop - first, dtype=self.dtype, device="cpu") if is_zero else self.buffer.read(first, stop)
        for function in deferred:
            values = function(values)
        return values

    def _add_piece(self, is_zero: bool, deferred: list[Transform], first: int, piece: Tensor) -> None:
        if deferred or not is_zero:
            piece = self._values(is_zero, deferred, first, first + len(piece)).add_(piece)
        super().write_piece(first, piece)

    def _apply_deferred(self) -> None:
        self._downloader.wait()
        if self._is_zero or self._deferred:
            for first, stop in pieces(self.numel):
                super().write_piece(first, self.read_piece(first, stop))
            self._is_zero, self._deferred = False, []
