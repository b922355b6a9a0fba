"""A tensor with no memory, and where its elements lie in a streamed weight."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ..tiers.arena import PLACE_ALIGNMENT
from .window import Weight

_GUARD = "CustomRNGKeyId"  # a dispatch key that no tensor of PyTorch's has


class Binding:
    __slots__ = ("dtype", "first", "last", "offset", "shape", "strides", "weight")

    def __init__(
        self, weight: Weight, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> None:
        self.weight, self.dtype, self.shape, self.strides, self.offset = weight, dtype, shape, strides, offset
        # The weight's elements that it needs. They are widened so that each is aligned as in the whole weight.
        start, end, unit = offset * dtype.itemsize, (offset + reach(shape, strides)) * dtype.itemsize, PLACE_ALIGNMENT
        itemsize, numel = weight.dtype.itemsize, weight.source.numel
        self.first = min(start // unit * unit // itemsize, numel)
        self.last = min(-(-end // unit) * unit // itemsize, numel)

    def view_of(self, values: Tensor, first: int) -> Tensor:
        """`values` are the weight's flat elements from `first` on."""
        offset = self.offset - first * values.itemsize // self.dtype.itemsize
        if values.dtype != self.dtype:
            values = values.view(torch.uint8)
            values = values[: values.numel() // self.dtype.itemsize * self.dtype.itemsize].view(self.dtype)
        return values.as_strided(self.shape, self.strides, values.storage_offset() + offset)


class BoundTensor(Tensor):
    _binding: Binding
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, weight: Weight, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int) -> Self:
        tensor: Self = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=weight.window.device, _extra_dispatch_keys=_guard()[0]
        )
        tensor._binding = Binding(weight, dtype, shape, strides, offset)
        return tensor

    def read(self) -> Tensor:
        """Its values, in memory of their own."""
        own = self._binding
        return own.view_of(own.weight.read(own.first, own.last), own.first).detach()


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    total = 1
    for size, step in zip(shape, strides, strict=True):
        if not size:
            return 0
        total += (size - 1) * step
    return total


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their span, in some order of the dimensions."""
    expected = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step != expected:
            return False
        expected *= size
    return True


def flat(dense: Tensor) -> Tensor:
    """Its elements in the order of memory."""
    return dense.detach().as_strided((dense.numel(),), (1,))


@cache
def _guard() -> tuple[Any, torch.library.Library]:
    """PyTorch lets `plain.data = streamed` through unseen, and the next use of `plain` would read from address 0.

    That assignment also copies dispatch keys. So streamed tensors carry one that they never reach themselves.
    """

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("A streamed weight was assigned to this tensor's `data`. Assign `weight.clone()` instead.")

    library = torch.library.Library("_", "IMPL")
    library.fallback(refuse, _GUARD)
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_GUARD)), library
