"""The CPU kernels. Each takes a range of tasks, and integer arguments that begin with a weight's description.

A weight's width is a multiple of 16, and so is a block's, which is a power of two. Wide tensors are float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba

from .lanes import (
    LANES,
    add_product,
    decode,
    load,
    load_one,
    prefetch,
    splat,
    store,
    store_one,
    sum_of,
    take_ticket,
    times,
)
from .threads import KERNEL_SIGNATURE

FLOAT = 4  # bytes
VECTOR = LANES * FLOAT
DOT_STEP = 2 * LANES  # weights whose products `dot_products` sums before it scales them
_AHEAD = 2048  # bytes that it prefetches ahead
STRIP = 6  # outputs whose sums stay in registers: with two inputs and a weight, 15 of AVX2's 16
PANEL_COLUMNS = 256
PANEL_STRIDE = (PANEL_COLUMNS + LANES) * FLOAT  # padded, so that rows do not share cache sets

_inline = numba.njit(inline="always", error_model="numpy")


class Weight(NamedTuple):
    codes: int  # address
    row_stride: int
    rows: int
    columns: int
    is_e4m3: bool
    grid: int  # address
    grid_columns: int
    block_rows: int
    block_shift: int  # log2 of a block's columns


@cache
def compiled(kernel: Callable[..., None]) -> Any:
    try:
        return numba.cfunc(KERNEL_SIGNATURE, error_model="numpy", cache=True)(kernel)
    except (RuntimeError, OSError):  # there is nowhere to keep the cache
        return numba.cfunc(KERNEL_SIGNATURE, error_model="numpy")(kernel)


def dequantize_rows(first: int, end: int, arguments: Any) -> None:
    weight, out, top = _weight(arguments), arguments[9], arguments[10]
    unit = splat(_unit(weight))
    for row in range(first, end):
        codes, scales = _row(weight, top + row)
        for column in range(0, weight.columns, LANES):
            values = times(times(decode(codes + column, weight.is_e4m3), unit), _scale(weight, scales, column))
            store(out + (row * weight.columns + column) * FLOAT, values)


def dot_products(first: int, end: int, arguments: Any) -> None:
    """`x @ weight.T` for very few rows of `x`, decoding in registers. A task is a row of the weight.

    The weight's width and a block's are multiples of `DOT_STEP` here.
    """
    weight, x, x_rows, out = _weight(arguments), arguments[9], arguments[10], arguments[11]
    for n in range(first, end):
        codes, scales = _row(weight, n)
        for m in range(x_rows):
            inputs = x + m * weight.columns * FLOAT
            # A loop for each format, so that its constants are in the instructions.
            if weight.is_e4m3:
                total = _dot(weight, codes, scales, inputs, True)
            else:
                total = _dot(weight, codes, scales, inputs, False)
            store_one(out + (m * weight.rows + n) * FLOAT, total * _unit(weight))


def panel_products(first: int, end: int, arguments: Any) -> None:
    """`x @ weight.T` or `x @ weight`, decoding a panel that fits in the cache and using it for every row of `x`.

    `x` is packed as [packs, depth, 16 rows]. A panel gives `width` outputs, over `step` of the depth. A task
    is a thread, with scratch memory of its own. It takes the next width until none is left, so a slow core does less.
    """
    weight, x, x_rows, out = _weight(arguments), arguments[9], arguments[10], arguments[11]
    transpose, width, step, tickets = arguments[12] != 0, arguments[13], arguments[14], arguments[15]
    panel = arguments[16] + first * arguments[17]
    sums = panel + (width if transpose else step) * PANEL_STRIDE  # [packs, width, 16 rows]
    outputs, depth = (weight.rows, weight.columns) if transpose else (weight.columns, weight.rows)
    packs = (x_rows + LANES - 1) // LANES

    for _ in range(outputs):
        start = take_ticket(tickets) * width
        if start >= outputs:
            break
        count = min(width, outputs - start)
        for index in range(packs * width):
            store(sums + index * VECTOR, splat(0.0))
        for at in range(0, depth, step):
            length = min(step, depth - at)
            if transpose:
                _decode_panel(weight, start, count, at, length, panel, PANEL_COLUMNS)
            else:
                _decode_panel(weight, at, length, start, count, panel, 4 * weight.row_stride)
            for pack in range(packs):
                inputs = x + (pack * depth + at) * VECTOR
                # The last strip may run into stale parts of the panel. Those sums are never read.
                for n in range(0, count, STRIP):
                    strip = sums + (pack * width + n) * VECTOR
                    if transpose:
                        _add_strip(strip, inputs, length, panel + n * PANEL_STRIDE, PANEL_STRIDE, FLOAT)
                    else:
                        _add_strip(strip, inputs, length, panel + n * FLOAT, FLOAT, PANEL_STRIDE)
        for m in range(x_rows):
            own = sums + (m // LANES) * width * VECTOR + (m % LANES) * FLOAT
            for n in range(count):
                store_one(out + (m * outputs + start + n) * FLOAT, load_one(own + n * VECTOR) * _unit(weight))


@_inline
def _dot(weight: Weight, codes: int, scales: int, inputs: int, is_e4m3: bool) -> Any:
    total = splat(0.0)
    for column in range(0, weight.columns, DOT_STEP):
        prefetch(codes + column + _AHEAD)
        at = inputs + column * FLOAT
        step = times(decode(codes + column, is_e4m3), load(at))
        step = add_product(step, decode(codes + column + LANES, is_e4m3), load(at + VECTOR))
        total = add_product(total, step, _scale(weight, scales, column))
    return sum_of(total)


@_inline
def _decode_panel(weight: Weight, top: int, rows: int, left: int, columns: int, panel: int, ahead: int) -> None:
    for row in range(rows):
        codes, scales = _row(weight, top + row)
        prefetch(scales + ((left + 2 * columns) >> weight.block_shift) * FLOAT)
        for column in range(left, left + columns, LANES):
            prefetch(codes + column + ahead)
            values = times(decode(codes + column, weight.is_e4m3), _scale(weight, scales, column))
            store(panel + row * PANEL_STRIDE + (column - left) * FLOAT, values)


@_inline
def _add_strip(sums: int, inputs: int, depth: int, weights: int, output_step: int, depth_step: int) -> None:
    sum0, sum1, sum2 = load(sums), load(sums + VECTOR), load(sums + 2 * VECTOR)
    sum3, sum4, sum5 = load(sums + 3 * VECTOR), load(sums + 4 * VECTOR), load(sums + 5 * VECTOR)
    for index in range(depth):
        rows, at = load(inputs + index * VECTOR), weights + index * depth_step
        sum0 = add_product(sum0, rows, splat(load_one(at)))
        sum1 = add_product(sum1, rows, splat(load_one(at + output_step)))
        sum2 = add_product(sum2, rows, splat(load_one(at + 2 * output_step)))
        sum3 = add_product(sum3, rows, splat(load_one(at + 3 * output_step)))
        sum4 = add_product(sum4, rows, splat(load_one(at + 4 * output_step)))
        sum5 = add_product(sum5, rows, splat(load_one(at + 5 * output_step)))
    for index, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
        store(sums + index * VECTOR, total)


@_inline
def _weight(arguments: Any) -> Weight:
    a = arguments
    return Weight(a[0], a[1], a[2], a[3], a[4] != 0, a[5], a[6], a[7], a[8])


@_inline
def _row(weight: Weight, row: int) -> tuple[int, int]:
    """The addresses of its codes and its scales."""
    return weight.codes + row * weight.row_stride, weight.grid + row // weight.block_rows * weight.grid_columns * FLOAT


@_inline
def _scale(weight: Weight, scales: int, column: int) -> Any:
    return splat(load_one(scales + (column >> weight.block_shift) * FLOAT))


@_inline
def _unit(weight: Weight) -> Any:
    """What `decode` falls short by. Products put it back once, at the end."""
    return numba.float32(256.0 if weight.is_e4m3 else 1.0)
