"""A linear layer with its LoRA adapter, for few rows of float32 on a CPU.

Libraries repack one operand at each call, which costs as much as the product itself when there are few rows. This
kernel reads the weight where it lies, once, and fetches the next part of it while it computes.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .simd import (
    FLOAT,
    HAS_AVX512,
    LANES,
    VECTOR,
    fma,
    inlined,
    launcher,
    load,
    load_one,
    prefetch,
    splat,
    store_one,
    sum_of,
)

MOST_ROWS = 96  # With more, oneDNN is as fast.
# A tile of sums and its operands fill the registers: AVX-512 has 32, and AVX2 has 16.
_TILE_ROWS, _TILE_OUTPUTS = 4 if HAS_AVX512 else 2, 4
_AHEAD = 2  # The kernel prefetches the weights of the tile that comes this many after.


def suits(weight: Tensor, *others: Tensor | None) -> bool:
    """Tell whether `FewRowsLinear` takes a weight, with its bias and adapter."""
    tensors = [tensor for tensor in (weight, *others) if tensor is not None]
    is_plain = all(type(t) is nn.Parameter and t.is_cpu and t.dtype == torch.float32 for t in tensors)
    return is_plain and all(tensor.is_contiguous() for tensor in tensors) and weight.shape[1] % LANES == 0


class FewRowsLinear:
    """Computes `x @ weight.T + bias + scaling * x @ down.T @ up.T` without gradients. Other input goes to `general`.

    `adapter` is (down, up, scaling). One thread at a time may call it.
    """

    def __init__(
        self,
        general: Callable[..., Tensor],
        weight: Tensor,
        bias: Tensor | None,
        adapter: tuple[Tensor, Tensor, float] | None = None,
    ) -> None:
        self._general, self._launch, self._threads = general, launcher(_linear), torch.get_num_threads()
        self._outputs, self._width = weight.shape
        down, up, scaling = adapter or (weight[:0], weight[:, :0], 0.0)
        if padding := -len(down) % LANES:
            down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
        # The first number is the scaling. Then each thread has room for `x @ down.T`.
        scratch = weight.new_empty(LANES + self._threads * MOST_ROWS * len(down))
        scratch[0] = scaling
        self._tensors = weight, bias, down, up, scratch  # The kernel has only their addresses.
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in self._tensors)
        self._arguments = (ctypes.c_int64 * 12)(0, 0, 0, *addresses, *weight.shape, len(down), self._threads)

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape, rows = input.shape, input.numel() // self._width
        if not 0 < rows <= MOST_ROWS or args or kwargs or input.dtype != torch.float32 or shape[-1] != self._width:
            return self._general(input, *args, **kwargs)
        input = input.contiguous()
        output = input.new_empty((*shape[:-1], self._outputs))
        self._arguments[:3] = [input.data_ptr(), output.data_ptr(), rows]
        self._launch(self._threads, self._arguments)
        return output


def _linear(first: int, end: int, arguments: Any) -> None:
    """Compute the outputs that fall to threads `first:end`. Each computes all of the small `x @ down.T` itself."""
    x, out, rows, weight, bias = arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]
    down, up, scratch = arguments[5], arguments[6], arguments[7]
    outputs, width, rank, threads = arguments[8], arguments[9], arguments[10], arguments[11]
    low_rank = scratch + VECTOR + first * MOST_ROWS * rank * FLOAT
    _multiply((x, down, width), (0, 0, 0), rows, 0, rank, low_rank, rank, 0, load_one(scratch))
    share = -(-outputs // (threads * LANES)) * LANES
    start, stop = min(first * share, outputs), min(end * share, outputs)
    _multiply((x, weight, width), (low_rank, up, rank), rows, start, stop, out, outputs, bias, 1.0)


@inlined
def _multiply(
    base: Any, adapter: Any, rows: int, start: int, stop: int, out: int, outputs: int, bias: int, scale: float
) -> None:
    """Write the columns `start:stop` of the sum of two products. Each is (rows' address, weight's address, width)."""
    zeros = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    passes = -(-rows // _TILE_ROWS)
    for column in range(start, stop, _TILE_OUTPUTS):
        columns = min(stop - column, _TILE_OUTPUTS)
        for row in range(0, rows, _TILE_ROWS):
            count = min(rows - row, _TILE_ROWS)
            # The passes over these weights divide the prefetching of later ones among them.
            ahead = (column + _AHEAD * _TILE_OUTPUTS) * passes + row // _TILE_ROWS * _TILE_OUTPUTS
            ahead, lines = base[1] + ahead * base[2] * FLOAT // passes, -(-_TILE_OUTPUTS // passes)
            sums = _add_tile((zeros, zeros, zeros, zeros), base, row, count, column, columns, ahead, lines)
            sums = _add_tile(sums, adapter, row, count, column, columns, 0, 0)
            at, biases = out + (row * outputs + column) * FLOAT, bias + column * FLOAT if bias else 0
            _store_row(sums[0], at, columns, biases, scale)
            if count > 1:
                _store_row(sums[1], at + outputs * FLOAT, columns, biases, scale)
            if count > 2:
                _store_row(sums[2], at + 2 * outputs * FLOAT, columns, biases, scale)
            if count > 3:
                _store_row(sums[3], at + 3 * outputs * FLOAT, columns, biases, scale)


@inlined
def _add_tile(sums: Any, product: Any, row: int, rows: int, column: int, columns: int, ahead: int, lines: int) -> Any:
    """Add the products of some rows and some outputs' weights, lane by lane. A short tile repeats its last of each."""
    stride = product[2] * FLOAT
    x0, x1, x2, x3 = _four_addresses(product[0] + row * stride, stride, rows)
    w0, w1, w2, w3 = _four_addresses(product[1] + column * stride, stride, columns)
    sums0, sums1, sums2, sums3 = sums
    for at in range(0, stride, VECTOR):
        if lines:
            prefetch(ahead + at * lines)
        if lines > 1:
            prefetch(ahead + at * lines + VECTOR)
        if lines > 2:
            prefetch(ahead + at * lines + 2 * VECTOR)
            prefetch(ahead + at * lines + 3 * VECTOR)
        weights = load(w0 + at), load(w1 + at), load(w2 + at), load(w3 + at)
        sums0, sums1 = _add_row(sums0, load(x0 + at), weights), _add_row(sums1, load(x1 + at), weights)
        if _TILE_ROWS == 4:
            sums2, sums3 = _add_row(sums2, load(x2 + at), weights), _add_row(sums3, load(x3 + at), weights)
    return sums0, sums1, sums2, sums3


@inlined
def _four_addresses(first: int, stride: int, count: int) -> tuple[int, int, int, int]:
    last = first + (count - 1) * stride
    return first, min(first + stride, last), min(first + 2 * stride, last), min(first + 3 * stride, last)


@inlined
def _add_row(sums: Any, x: Any, w: Any) -> Any:
    return fma(x, w[0], sums[0]), fma(x, w[1], sums[1]), fma(x, w[2], sums[2]), fma(x, w[3], sums[3])


@inlined
def _store_row(sums: Any, out: int, columns: int, bias: int, scale: float) -> None:
    _store_sum(sums[0], out, bias, 0, scale)
    if columns > 1:
        _store_sum(sums[1], out, bias, FLOAT, scale)
    if columns > 2:
        _store_sum(sums[2], out, bias, 2 * FLOAT, scale)
    if columns > 3:
        _store_sum(sums[3], out, bias, 3 * FLOAT, scale)


@inlined
def _store_sum(lanes: Any, out: int, bias: int, at: int, scale: float) -> None:
    total = sum_of(lanes) * numba.float32(scale)
    store_one(out + at, total + load_one(bias + at) if bias else total)
