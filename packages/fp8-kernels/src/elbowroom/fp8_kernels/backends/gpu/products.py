"""The kernels for `x @ weight.T + bias`. Rows of `x` and of the weight are contiguous, and `bias` may be None."""

import triton
import triton.language as tl

from .codes import decode, load_scales, tile_scales


@triton.jit
def few_rows(
    x: tl.tensor,
    codes: tl.tensor,
    grid: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    x_rows: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    codes_stride: tl.tensor,
    DEPTH: tl.constexpr,
    E4M3: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Weights are dequantized in registers, to the very values that `dequantize` gives. `x` fits in one tile."""
    m = tl.arange(0, TILE_ROWS).to(tl.int64)
    n = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for left in range(0, DEPTH, STEP):
        k = left + tl.arange(0, STEP)
        inputs = _load_rows(x, m, k, x_rows, x_stride, DEPTH)
        stored = _load_rows(codes, n, k, outputs, codes_stride, DEPTH)
        scales = tile_scales(grid, n, left, outputs, DEPTH, BLOCK_ROWS, BLOCK_COLUMNS, RUN, STEP)
        weights = (decode(stored, E4M3, NATIVE).to(tl.float32) * scales).to(inputs.dtype)
        sums = tl.dot(inputs, tl.trans(weights), sums)
    _finish(sums, bias, out, m, n, x_rows, outputs)


@triton.jit
def both_fp8(
    x_codes: tl.tensor,
    x_grid: tl.tensor,
    codes: tl.tensor,
    grid: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    x_rows: tl.tensor,
    outputs: tl.tensor,
    codes_stride: tl.tensor,
    DEPTH: tl.constexpr,
    E4M3: tl.constexpr,
    NATIVE: tl.constexpr,
    X_BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A step lies within one block of both operands, so their scales apply to its sums."""
    down = tl.cdiv(x_rows, TILE_ROWS)  # neighbouring programs read the same weights
    m = (tl.program_id(0) % down).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    n = (tl.program_id(0) // down).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x_grid += m * tl.cdiv(DEPTH, X_BLOCK)
    grid += n // BLOCK_ROWS * tl.cdiv(DEPTH, BLOCK_COLUMNS)
    sums = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for left in range(0, DEPTH, STEP):
        k = left + tl.arange(0, STEP)
        inputs = _operand(_load_rows(x_codes, m, k, x_rows, DEPTH, DEPTH), True, NATIVE)
        weights = _operand(_load_rows(codes, n, k, outputs, codes_stride, DEPTH), E4M3, NATIVE)
        x_scales = tl.load(x_grid + left // X_BLOCK, m < x_rows, other=1.0)
        scales = load_scales(grid + left // BLOCK_COLUMNS, n < outputs)
        sums += tl.dot(inputs, tl.trans(weights)) * x_scales[:, None] * scales[None, :]
    _finish(sums, bias, out, m, n, x_rows, outputs)


@triton.jit
def _operand(codes: tl.tensor, E4M3: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """With no FP8 tensor cores, the same values go through the float16 ones."""
    if not NATIVE:
        operand = decode(codes, E4M3, False)
    elif E4M3:
        operand = codes.to(tl.float8e4nv, bitcast=True)
    else:
        operand = codes.to(tl.float8e5, bitcast=True)
    return operand


@triton.jit
def _load_rows(
    matrix: tl.tensor, rows: tl.tensor, k: tl.tensor, row_count: tl.tensor, stride: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    inside = (rows < row_count)[:, None] & (k < DEPTH)[None, :]
    return tl.load(matrix + rows[:, None] * stride + k[None, :], inside, other=0)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_rows: tl.tensor,
    outputs: tl.tensor,
) -> None:
    if bias is not None:
        sums += tl.load(bias + n, n < outputs, other=0.0).to(tl.float32)[None, :]
    inside = (m < x_rows)[:, None] & (n < outputs)[None, :]
    tl.store(out + m[:, None] * outputs + n[None, :], sums.to(out.dtype.element_ty), inside)
