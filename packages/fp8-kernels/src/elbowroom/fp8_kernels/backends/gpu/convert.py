"""The kernels that quantize and dequantize. Inputs may have any strides, and outputs are contiguous."""

import triton
import triton.language as tl

from .codes import decode, encode, locate_tile, tile_scales


@triton.jit
def run_maxima(
    weight: tl.tensor,
    maxima: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store the largest magnitude of every `RUN` adjacent values in a row."""
    rows, left, columns, inside = locate_tile(row_count, column_count, HEIGHT, WIDTH)
    values = tl.load(weight + rows[:, None] * row_stride + columns[None, :] * column_stride, inside, other=0.0)
    # Compare as integers, where NaN is the largest value. A float maximum would ignore NaN.
    magnitudes = values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = tl.max(tl.reshape(magnitudes, (HEIGHT, WIDTH // RUN, RUN)), 2).to(tl.float32, bitcast=True)
    runs, run_count = left // RUN + tl.arange(0, WIDTH // RUN), tl.cdiv(column_count, RUN)
    wanted = (rows < row_count)[:, None] & (runs < run_count)[None, :]
    tl.store(maxima + rows[:, None] * run_count + runs[None, :], largest, wanted)


@triton.jit
def quantize(
    weight: tl.tensor,
    grid: tl.tensor,
    codes: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Divide a tile of the weight by its scales, and store it as e4m3 bytes."""
    rows, left, columns, inside = locate_tile(row_count, column_count, HEIGHT, WIDTH)
    values = tl.load(weight + rows[:, None] * row_stride + columns[None, :] * column_stride, inside, other=0.0)
    scales = tile_scales(grid, rows, left, row_count, column_count, BLOCK_ROWS, BLOCK_COLUMNS, RUN, WIDTH)
    scaled = tl.div_rn(values.to(tl.float32), scales)  # Triton's `/` is only approximate.
    tl.store(codes + rows[:, None] * column_count + columns[None, :], encode(scaled), inside)


@triton.jit
def dequantize(
    codes: tl.tensor,
    grid: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    E4M3: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Decode a tile of codes, multiply it by its scales, and store it in the dtype of `out`."""
    rows, left, columns, inside = locate_tile(row_count, column_count, HEIGHT, WIDTH)
    stored = tl.load(codes + rows[:, None] * row_stride + columns[None, :] * column_stride, inside, other=0)
    scales = tile_scales(grid, rows, left, row_count, column_count, BLOCK_ROWS, BLOCK_COLUMNS, RUN, WIDTH)
    values = decode(stored, E4M3, NATIVE).to(tl.float32) * scales
    tl.store(out + rows[:, None] * column_count + columns[None, :], values.to(out.dtype.element_ty), inside)
