"""The numba kernels. Each takes a range of tasks and an array of integers, whose first nine are a `Weight`.

A weight's width is a multiple of 16. A block's width is the whole row, or a power of two of at least 16. All tensors
other than the codes are float32.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba

from .lanes import LANES, decode, fetch_add, fma, load, load_one, mul, prefetch, reduce_sum, splat, store, store_one
from .threads import KERNEL_SIGNATURE

FLOAT = 4  # Sizes and strides are in bytes.
VECTOR = LANES * FLOAT
DOT_STEP = 2 * LANES  # `dot_products` sums this many products before it applies a scale.
_PREFETCH = 2048  # `dot_products` prefetches this many bytes ahead.
STRIP = 6  # This many outputs are summed at once. With the operands, they fill 15 of AVX2's 16 registers.
PANEL_COLUMNS = 256
PANEL_STRIDE = (PANEL_COLUMNS + LANES) * FLOAT  # The padding keeps rows from sharing cache sets.

_inline = numba.njit(inline="always", error_model="numpy")


class Weight(NamedTuple):
    """An FP8 weight as integers. `codes` and `grid` are addresses, and `block_shift` is log2 of the block's width."""

    codes: int
    row_stride: int
    rows: int
    columns: int
    is_e4m3: bool
    grid: int
    grid_columns: int
    block_rows: int
    block_shift: int


@cache
def compiled(kernel: Callable[..., None]) -> Any:
    """Compile a kernel to a C function, with a disk cache if possible."""
    try:
        return numba.cfunc(KERNEL_SIGNATURE, error_model="numpy", cache=True)(kernel)
    except (RuntimeError, OSError):  # The cache folder is not writable.
        return numba.cfunc(KERNEL_SIGNATURE, error_model="numpy")(kernel)


def dequantize_rows(first: int, end: int, arguments: Any) -> None:
    """Dequantize the weight's rows from `top` onwards into `out`. A task is one row."""
    weight, out, top = _weight(arguments), arguments[9], arguments[10]
    factor = splat(_rescale(weight))
    for row in range(first, end):
        codes, scales = _row(weight, top + row)
        for column in range(0, weight.columns, LANES):
            values = mul(mul(decode(codes + column, weight.is_e4m3), factor), _scale(weight, scales, column))
            store(out + (row * weight.columns + column) * FLOAT, values)


def dot_products(first: int, end: int, arguments: Any) -> None:
    """Compute `x @ weight.T` for very few rows of `x`, decoding in registers. A task is one row of the weight.

    The widths of the weight and of its blocks must be multiples of `DOT_STEP`.
    """
    weight, x, x_rows, out = _weight(arguments), arguments[9], arguments[10], arguments[11]
    for n in range(first, end):
        codes, scales = _row(weight, n)
        for m in range(x_rows):
            inputs = x + m * weight.columns * FLOAT
            # A literal flag compiles one loop per format, with its constants inlined.
            if weight.is_e4m3:
                total = _dot(weight, codes, scales, inputs, True)
            else:
                total = _dot(weight, codes, scales, inputs, False)
            store_one(out + (m * weight.rows + n) * FLOAT, total * _rescale(weight))


def panel_products(first: int, end: int, arguments: Any) -> None:
    """Compute `x @ weight.T` or `x @ weight` by decoding cache-sized panels and reusing each for all rows of `x`.

    `x` is packed as [packs, depth, 16 rows]. A panel covers `width` outputs and `step` values of the depth. A task is
    a thread with its own scratch memory. Threads claim outputs from a shared counter, so a slow core does less.
    """
    weight, x, x_rows, out = _weight(arguments), arguments[9], arguments[10], arguments[11]
    transpose, width, step, counter = arguments[12] != 0, arguments[13], arguments[14], arguments[15]
    panel = arguments[16] + first * arguments[17]
    sums = panel + (width if transpose else step) * PANEL_STRIDE  # The shape is [packs, width, 16 rows].
    outputs, depth = (weight.rows, weight.columns) if transpose else (weight.columns, weight.rows)
    packs = (x_rows + LANES - 1) // LANES

    for _ in range(outputs):
        start = fetch_add(counter) * width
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
            row_sums = sums + (m // LANES) * width * VECTOR + (m % LANES) * FLOAT
            for n in range(count):
                store_one(out + (m * outputs + start + n) * FLOAT, load_one(row_sums + n * VECTOR) * _rescale(weight))


@_inline
def _dot(weight: Weight, codes: int, scales: int, inputs: int, is_e4m3: bool) -> Any:
    """Return the dot product of one weight row and one input row, without the decode factor."""
    total = splat(0.0)
    for column in range(0, weight.columns, DOT_STEP):
        prefetch(codes + column + _PREFETCH)
        at = inputs + column * FLOAT
        step = mul(decode(codes + column, is_e4m3), load(at))
        step = fma(decode(codes + column + LANES, is_e4m3), load(at + VECTOR), step)
        total = fma(step, _scale(weight, scales, column), total)
    return reduce_sum(total)


@_inline
def _decode_panel(weight: Weight, top: int, rows: int, left: int, columns: int, panel: int, ahead: int) -> None:
    """Decode and scale a rectangle of the weight into `panel`, prefetching `ahead` bytes."""
    for row in range(rows):
        codes, scales = _row(weight, top + row)
        prefetch(scales + ((left + 2 * columns) >> weight.block_shift) * FLOAT)
        for column in range(left, left + columns, LANES):
            prefetch(codes + column + ahead)
            values = mul(decode(codes + column, weight.is_e4m3), _scale(weight, scales, column))
            store(panel + row * PANEL_STRIDE + (column - left) * FLOAT, values)


@_inline
def _add_strip(sums: int, inputs: int, depth: int, weights: int, output_step: int, depth_step: int) -> None:
    """Accumulate the products of 16 input rows with `STRIP` outputs' weights into `sums`."""
    sum0, sum1, sum2 = load(sums), load(sums + VECTOR), load(sums + 2 * VECTOR)
    sum3, sum4, sum5 = load(sums + 3 * VECTOR), load(sums + 4 * VECTOR), load(sums + 5 * VECTOR)
    for index in range(depth):
        rows, at = load(inputs + index * VECTOR), weights + index * depth_step
        sum0 = fma(rows, splat(load_one(at)), sum0)
        sum1 = fma(rows, splat(load_one(at + output_step)), sum1)
        sum2 = fma(rows, splat(load_one(at + 2 * output_step)), sum2)
        sum3 = fma(rows, splat(load_one(at + 3 * output_step)), sum3)
        sum4 = fma(rows, splat(load_one(at + 4 * output_step)), sum4)
        sum5 = fma(rows, splat(load_one(at + 5 * output_step)), sum5)
    for index, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
        store(sums + index * VECTOR, total)


@_inline
def _weight(a: Any) -> Weight:
    """Read the `Weight` at the start of a kernel's argument array."""
    return Weight(a[0], a[1], a[2], a[3], a[4] != 0, a[5], a[6], a[7], a[8])


@_inline
def _row(weight: Weight, row: int) -> tuple[int, int]:
    """Return the addresses of a row's codes and scales."""
    return weight.codes + row * weight.row_stride, weight.grid + row // weight.block_rows * weight.grid_columns * FLOAT


@_inline
def _scale(weight: Weight, scales: int, column: int) -> Any:
    return splat(load_one(scales + (column >> weight.block_shift) * FLOAT))


@_inline
def _rescale(weight: Weight) -> Any:
    """Return the factor that `decode` leaves out. Products apply it once, at the end."""
    return numba.float32(256.0 if weight.is_e4m3 else 1.0)
