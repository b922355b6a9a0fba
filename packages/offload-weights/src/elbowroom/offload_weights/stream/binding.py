"""Tensors without memory that are bound to a view of a streamed weight."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..private_api import NO_TORCH_FUNCTION, data_assignment_guard, make_wrapper_subclass
from ..tiers.arena import SLOT_ALIGNMENT
from .window import Weight


class Binding:
    """The dtype, shape, strides and offset with which a tensor views a streamed weight."""

    __slots__ = ("dtype", "first", "offset", "shape", "stop", "strides", "weight")

    def __init__(
        self, weight: Weight, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> None:
        self.weight, self.dtype, self.shape, self.strides, self.offset = weight, dtype, shape, strides, offset
        # The view needs elements `first:stop`. The range is widened so that they keep their alignment when loaded.
        start, end = offset * dtype.itemsize, (offset + span_numel(shape, strides)) * dtype.itemsize
        itemsize, numel = weight.dtype.itemsize, weight.numel
        self.first = min(start // SLOT_ALIGNMENT * SLOT_ALIGNMENT // itemsize, numel)
        self.stop = min(-(-end // SLOT_ALIGNMENT) * SLOT_ALIGNMENT // itemsize, numel)

    def view_of(self, values: Tensor, first: int) -> Tensor:
        """Apply this view to `values`, which are the weight's flat elements from index `first` on."""
        offset = self.offset - first * values.itemsize // self.dtype.itemsize
        if values.dtype != self.dtype:
            values = values.view(torch.uint8)
            values = values[: values.numel() // self.dtype.itemsize * self.dtype.itemsize].view(self.dtype)
        return values.as_strided(self.shape, self.strides, values.storage_offset() + offset)


class BoundTensor(Tensor):
    """A tensor with no memory and a `Binding`. The subclass `StreamedTensor` makes operations on it work."""

    _binding: Binding
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, weight: Weight, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int) -> Self:
        """Make a tensor that views `weight` in the given way."""
        guard, _ = data_assignment_guard(_refuse_use)
        tensor = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=weight.window.device, **guard)
        tensor._binding = Binding(weight, dtype, shape, strides, offset)
        return tensor

    def is_whole(self) -> bool:
        """Tell whether this tensor views each element of its weight once, in the weight's dtype."""
        weight = self._binding.weight
        return self.dtype == weight.dtype and self.numel() == weight.numel and is_dense(self)

    def read(self) -> Tensor:
        """Return the values as a plain tensor in new memory."""
        binding = self._binding
        return binding.view_of(binding.weight.read(binding.first, binding.stop), binding.first).detach()


def span_numel(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the storage elements from a tensor's first element to its last, including gaps."""
    total = 1
    for size, step in zip(shape, strides, strict=True):
        if not size:
            return 0
        total += (size - 1) * step
    return total


def is_dense(tensor: Tensor) -> bool:
    """Tell whether a tensor's elements have no gaps or overlaps, in some order of its dimensions."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def flat(dense: Tensor) -> Tensor:
    """View a dense tensor as one dimension, in memory order."""
    return dense.detach().as_strided((dense.numel(),), (1,))


def _refuse_use(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError("A streamed weight was assigned to this tensor's `data`. Assign `weight.clone()` instead.")
