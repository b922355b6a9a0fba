"""Streamed values that change at every step, and so are rewritten in place: trainable weights and optimizer state."""

import torch
from torch import Tensor

from ..tiers.buffer import Buffer, pieces
from ..tiers.source import Source
from ..tiers.stores import misalignment_of
from .window import Weight, Window


class MutableWeight(Weight):
    """Values in a `Buffer`. Every write gives it a new `source`, so no earlier load is taken for the new values."""

    def __init__(self, window: Window, buffer: Buffer, name: str) -> None:
        super().__init__(window, Source([buffer.run], buffer.dtype), name)
        self.buffer = buffer

    def cast(self, dtype: torch.dtype, requires_grad: bool) -> Weight | None:
        return None

    def read_piece(self, first: int, stop: int) -> Tensor:
        return self.buffer.read(first, stop)

    def write_piece(self, first: int, values: Tensor) -> None:
        """Overwrite the elements from `first` on with the flat tensor `values`."""
        self.buffer.write(first, values)
        self._source = Source([self.buffer.run], self.dtype)

    def write(self, values: Tensor) -> None:
        for first, stop in pieces(self.numel):
            self.write_piece(first, values[first:stop])


class TrainableWeight(MutableWeight):
    """A trainable parameter's values. With `autocast_dtype`, a second copy in that dtype is what gets streamed."""

    def __init__(
        self,
        window: Window,
        name: str,
        numel: int,
        dtype: torch.dtype,
        misalignment: int,
        autocast_dtype: torch.dtype | None,
    ) -> None:
        super().__init__(window, window.store.allocate(numel, dtype, misalignment, autocast_dtype is None), name)
        self.autocast_copy = None
        if autocast_dtype is not None:
            buffer = window.store.allocate(numel, autocast_dtype, is_streamed=True)
            self.autocast_copy = MutableWeight(window, buffer, name)

    def cast(self, dtype: torch.dtype, requires_grad: bool) -> Weight | None:
        # Autocast keeps its casts of trainable parameters even without gradients, so those must hold no memory.
        return _Cast(self, dtype) if requires_grad else None

    def replacement(self, values: Tensor) -> Weight:
        is_narrowed = self.autocast_copy is not None and values.dtype == self.dtype
        autocast_dtype = self.autocast_copy.dtype if self.autocast_copy and is_narrowed else None
        weight = TrainableWeight(
            self.window, self.name, len(values), values.dtype, misalignment_of(values), autocast_dtype
        )
        weight.write(values)
        return weight

    def write_piece(self, first: int, values: Tensor) -> None:
        if self.window.device.type == "cuda":  # Work that is queued may not have read the old values yet.
            torch.cuda.current_stream(self.window.device).synchronize()
        super().write_piece(first, values)
        if self.autocast_copy is not None:
            self.autocast_copy.write_piece(first, values)


class _Cast(Weight):
    """A trainable weight that is cast on every use. It is valid only until that weight changes."""

    def __init__(self, weight: TrainableWeight, dtype: torch.dtype) -> None:
        copy = weight.autocast_copy
        stored = copy if copy is not None and copy.dtype == dtype else weight
        vars(self).update(vars(stored), dtype=dtype)
        self._original: tuple[Weight, Source] | None = weight, weight.source

    @property
    def source(self) -> Source:
        if self._original is not None and self._original[0].source is not self._original[1]:
            raise RuntimeError(
                f"{self.name} changed after it was cast to {self.dtype}, and the cast holds no values. Leave the "
                "autocast block before the optimizer's step, or use `detach().to(dtype)` for a copy."
            )
        return self._source

    def cast(self, dtype: torch.dtype, requires_grad: bool) -> Weight | None:
        return None

    def write(self, values: Tensor) -> None:
        super().write(values)
        self._original = None  # From now on it has values of its own.


def streamed_form(weight: Weight) -> Weight:
    """Return what a model's operations load in place of `weight`: its autocast copy if it has one."""
    return (weight.autocast_copy if isinstance(weight, TrainableWeight) else None) or weight
