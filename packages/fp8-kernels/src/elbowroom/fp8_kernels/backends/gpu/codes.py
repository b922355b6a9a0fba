"""Helpers for the Triton kernels. Weights are loaded as bytes, because Ampere has no FP8 type."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, E4M3: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert FP8 bytes to float16, which is exact. `NATIVE` uses the chip's e4m3 conversion instruction."""
    if not E4M3:
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        # The sign is now in bit 14 too. That bit must be 0, or 1 for NaN, the one code that carries into it.
        values = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest e4m3 byte, ties to even, clamped to 448. Triton's cast rounds twice on sm_89."""
    bits = values.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
    # Drop 20 bits of the fraction, and move the exponent's bias from 127 to 7.
    normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
    # Adding 2 ** 14 rounds to a multiple of 2 ** -9, and leaves that multiple in the low bits.
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(magnitude < 0x3C800000, subnormal, normal) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def load_scales(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load float or e8m0 scales as float32."""
    stored = tl.load(pointers, mask, other=1)
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        # The extreme exponents set the fraction's top bit: 2 ** -127 is subnormal, and 255 is NaN.
        bits = (exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)
        scales = bits.to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def tile_scales(
    grid: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a [rows, WIDTH] tile of per-weight scales from a contiguous grid. `RUN` adjacent weights share one."""
    starts = left + tl.arange(0, WIDTH // RUN) * RUN
    offsets = (rows // BLOCK_ROWS)[:, None] * tl.cdiv(column_count, BLOCK_COLUMNS) + (starts // BLOCK_COLUMNS)[None, :]
    scales = load_scales(grid + offsets, (rows < row_count)[:, None] & (starts < column_count)[None, :])
    return tl.reshape(tl.broadcast_to(scales[:, :, None], (rows.shape[0], WIDTH // RUN, RUN)), (rows.shape[0], WIDTH))


@triton.jit
def locate_tile(
    row_count: tl.tensor, column_count: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's rows, first column, columns and bounds mask. Indices are int64 to avoid overflow."""
    across = tl.cdiv(column_count, WIDTH)
    rows = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    left = (tl.program_id(0) % across).to(tl.int64) * WIDTH
    columns = left + tl.arange(0, WIDTH)
    return rows, left, columns, (rows < row_count)[:, None] & (columns < column_count)[None, :]
