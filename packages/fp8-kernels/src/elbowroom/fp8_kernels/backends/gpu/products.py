"""The kernels for `x @ weight.T + bias`. Rows of `x` and of the weight are contiguous, and `bias` may be None."""

import triton
import triton.language as tl

from .codes import decode, load_scales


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
    SLICES: tl.constexpr,
) -> None:
    """Multiply an `x` that fits in one tile. Weights are dequantized in registers, exactly as `dequantize` does.

    Each warp sums one slice of the depth, so tiles have the shape [slices, rows, step].
    """
    m = tl.arange(0, TILE_ROWS).to(tl.int64)
    n = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    has_input, has_output = (m < x_rows)[None, :, None], (n < outputs)[None, :, None]
    grid += (n // BLOCK_ROWS)[None, :, None] * tl.cdiv(DEPTH, BLOCK_COLUMNS)
    sums = tl.zeros((SLICES, TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for left in range(0, DEPTH, SLICES * STEP):
        slices = left + tl.arange(0, SLICES)[:, None, None] * STEP
        k, runs = slices + tl.arange(0, STEP)[None, None, :], slices + tl.arange(0, STEP // RUN)[None, None, :] * RUN
        inputs = tl.load(x + m[None, :, None] * x_stride + k, has_input & (k < DEPTH), other=0)
        stored = tl.load(codes + n[None, :, None] * codes_stride + k, has_output & (k < DEPTH), other=0)
        scales = load_scales(grid + runs // BLOCK_COLUMNS, has_output & (runs < DEPTH))
        scales = tl.broadcast_to(scales[:, :, :, None], (SLICES, TILE_OUTPUTS, STEP // RUN, RUN))
        weights = decode(stored, E4M3, NATIVE).to(tl.float32) * tl.reshape(scales, (SLICES, TILE_OUTPUTS, STEP))
        sums = tl.dot(weights.to(inputs.dtype), tl.permute(inputs, (0, 2, 1)), sums)
    _finish(tl.trans(tl.sum(sums, 0)), bias, out, m, n, x_rows, outputs)


@triton.jit
def one_row(
    x: tl.tensor,
    codes: tl.tensor,
    grid: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    outputs: tl.tensor,
    codes_stride: tl.tensor,
    DEPTH: tl.constexpr,
    E4M3: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Multiply a single row without tensor cores, which allows many small programs.

    A thread sums `RUN` products in float32, and then applies their scale.
    """
    n = tl.program_id(0).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    grid += (n // BLOCK_ROWS)[:, None] * tl.cdiv(DEPTH, BLOCK_COLUMNS)
    sums = tl.zeros((TILE_OUTPUTS, STEP // RUN), tl.float32)
    for left in tl.static_range(0, DEPTH, STEP):
        runs = left + tl.arange(0, STEP // RUN)[None, :] * RUN
        k = runs[:, :, None] + tl.arange(0, RUN)[None, None, :]
        stored = tl.load(
            codes + n[:, None, None] * codes_stride + k, (n < outputs)[:, None, None] & (k < DEPTH), other=0
        )
        products = decode(stored, E4M3, NATIVE).to(tl.float32) * tl.load(x + k, k < DEPTH, other=0).to(tl.float32)
        sums += tl.sum(products, 2) * load_scales(grid + runs // BLOCK_COLUMNS, (n < outputs)[:, None] & (runs < DEPTH))
    _finish(tl.sum(sums, 1)[None, :], bias, out, tl.arange(0, 1), n, 1, outputs)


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
    """Multiply FP8 input by FP8 weights. A step lies inside one block of each, so scales apply to its sums."""
    down = tl.cdiv(x_rows, TILE_ROWS)  # Neighbouring programs read the same weights.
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
    """Convert bytes to an operand of `tl.dot`: FP8 if the chip has FP8 tensor cores, else float16."""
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
    """Add the bias to a tile of sums, and store it."""
    if bias is not None:
        sums += tl.load(bias + n, n < outputs, other=0.0).to(tl.float32)[None, :]
    inside = (m < x_rows)[:, None] & (n < outputs)[None, :]
    tl.store(out + m[:, None] * outputs + n[None, :], sums.to(out.dtype.element_ty), inside)
