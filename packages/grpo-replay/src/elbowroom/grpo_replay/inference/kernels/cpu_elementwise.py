"""RMS norm and SiLU for few rows of float32 on a CPU. In PyTorch, their set-up takes longer than their arithmetic."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .simd import FLOAT, LANES, VECTOR, add, div, exp, fma, launcher, load, load_one, mul, splat, store, sum_of

_MOST_ELEMENTS = 2**17  # With more, PyTorch's threads are faster than this one.


class FewRowsNorm:
    """Computes `x * weight / sqrt(mean(x * x) + epsilon)` without gradients. Other input goes to `general`."""

    def __init__(self, general: Callable[..., Tensor], weight: Tensor, epsilon: float) -> None:
        self._general, self._launch, self._width = general, launcher(_rms_norm), len(weight)
        self._tensors = weight.contiguous(), weight.new_full((1,), epsilon)  # The kernel has only their addresses.
        self._arguments = (ctypes.c_int64 * 6)(0, 0, 0, self._width, *(tensor.data_ptr() for tensor in self._tensors))

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or x.shape[-1] != self._width or self._width % LANES or not _suits(x):
            return self._general(x, *args, **kwargs)
        output = torch.empty_like(x)
        self._arguments[:3] = [x.data_ptr(), output.data_ptr(), x.numel()]
        self._launch(1, self._arguments)
        return output


def silu(input: Tensor) -> Tensor:
    """Equal `torch.nn.functional.silu`, without gradients."""
    if not _suits(input):
        return torch.nn.functional.silu(input)
    output = torch.empty_like(input)
    launcher(_silu)(1, (ctypes.c_int64 * 3)(input.data_ptr(), output.data_ptr(), input.numel()))
    return output


def _suits(x: Tensor) -> bool:
    count = x.numel()
    return count <= _MOST_ELEMENTS and count % LANES == 0 and x.dtype == torch.float32 and x.is_contiguous()


def _rms_norm(first: int, end: int, arguments: Any) -> None:
    x, out, count, width, weight = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    for row in range(0, count * FLOAT, width * FLOAT):
        squares = splat(0.0)
        for at in range(row, row + width * FLOAT, VECTOR):
            squares = fma(load(x + at), load(x + at), squares)
        factor = splat((sum_of(squares) / width + load_one(arguments[5])) ** -0.5)
        for at in range(0, width * FLOAT, VECTOR):
            store(out + row + at, mul(mul(load(x + row + at), factor), load(weight + at)))


def _silu(first: int, end: int, arguments: Any) -> None:
    x, out = arguments[0], arguments[1]
    for at in range(0, arguments[2] * FLOAT, VECTOR):
        store(out + at, div(load(x + at), add(splat(1.0), exp(mul(load(x + at), splat(-1.0))))))
