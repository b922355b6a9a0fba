"""Between FP8 bytes and floats, inside kernels. Weights are loaded as bytes, as Ampere has no FP8 type."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, E4M3: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """uint8 to float16, which holds every code exactly. `NATIVE` is for chips with an e4m3 conversion."""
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
    """float32 to the nearest e4m3 byte, ties to even, at most 448. Triton's own cast rounds twice on sm_89."""
    bits = values.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
    # Drop 20 bits of the fraction, and move the exponent's bias from 127 to 7.
    normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2 ** 14, float32's own rounding leaves a count of 2 ** -9 in the low bits.
    subnormal = (magnitude.to(tl.float32, bitcast=True) + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(magnitude < 0x3C800000, subnormal, normal) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def load_scales(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """float32, from any float or from e8m0 bytes."""
    stored = tl.load(pointers, mask, other=1)
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        # The two ends set the fraction's top bit: 2 ** -127 is subnormal, and 255 is NaN.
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
    """[rows, WIDTH]: each weight's scale, from a contiguous grid. `RUN` neighbours in a row always share one."""
    starts = left + tl.arange(0, WIDTH // RUN) * RUN
    places = (rows // BLOCK_ROWS)[:, None] * tl.cdiv(column_count, BLOCK_COLUMNS) + (starts // BLOCK_COLUMNS)[None, :]
    scales = load_scales(grid + places, (rows < row_count)[:, None] & (starts < column_count)[None, :])
    return tl.reshape(tl.broadcast_to(scales[:, :, None], (rows.shape[0], WIDTH // RUN, RUN)), (rows.shape[0], WIDTH))


@triton.jit
def tile_place(columns: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and first column. Both are int64, so that no offset overflows."""
    across = tl.cdiv(columns, WIDTH)
    rows = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    return rows, (tl.program_id(0) % across).to(tl.int64) * WIDTH
