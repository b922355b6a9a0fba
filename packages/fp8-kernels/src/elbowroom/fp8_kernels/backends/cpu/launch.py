"""The CPU back end's entry points. They choose a kernel, or fall back to `reference` if none supports the input."""

import platform
from functools import cache

import torch
from torch import Tensor

from ...layout import Block, ceil_div, float_scales, is_power_of_two
from .. import reference
from . import kernels
from .lanes import LANES
from .threads import run_tasks

quantize, gated, gated_backward = reference.quantize, reference.gated, reference.gated_backward

# These were measured on a 4096 x 4096 weight, on two Zen 3 cores.
_MAX_DOT_ROWS = 3  # With more rows, one 16-row product is faster than decoding once per row.
_MAX_PACKED_ROWS = 512  # The sums of this many rows fit in the L2 cache.
_WEIGHTS_PER_THREAD = 2**16  # Fewer weights do not pay for another thread.


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    if not _is_supported(codes, block):
        reference.dequantize(codes, grid, block, out)
        return
    codes, grid = _kernel_operands(codes, grid)
    kernel, weight = kernels.compiled(kernels.dequantize_rows), _describe(codes, grid, block)
    grain_size = _WEIGHTS_PER_THREAD // weight.columns + 1
    if out.dtype == torch.float32:
        run_tasks(kernel, weight.rows, grain_size, *weight, out.data_ptr(), 0)
        return
    step = min(reference.PANEL_SIZE // weight.columns + 1, weight.rows)
    panel = out.new_empty((step, weight.columns), dtype=torch.float32)
    for start in range(0, weight.rows, step):
        count = min(step, weight.rows - start)
        run_tasks(kernel, count, grain_size, *weight, panel.data_ptr(), start)
        out[start : start + count] = panel[:count]


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    if x.dtype == torch.float64 or not _is_supported(codes, block):
        return reference.matmul(x, codes, grid, bias, block, transpose)
    codes, grid = _kernel_operands(codes, grid)  # These variables keep alive the memory that `weight` points to.
    weight = _describe(codes, grid, block)
    out = x.new_empty((x.shape[0], codes.shape[0 if transpose else 1]), dtype=torch.float32)
    if transpose and x.shape[0] <= _MAX_DOT_ROWS and not (weight.columns | block[1]) % kernels.DOT_STEP:
        _dot_products(x, weight, out)
    elif x.shape[0] <= _MAX_PACKED_ROWS:
        _panel_products(x, weight, out, transpose)
    else:
        for rows, out_rows in zip(x.split(_MAX_PACKED_ROWS), out.split(_MAX_PACKED_ROWS), strict=True):
            _panel_products(rows, weight, out_rows, transpose)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    return matmul(reference.rounded_input(x), codes, grid, bias, block, True).to(x.dtype)


def _dot_products(x: Tensor, weight: kernels.Weight, out: Tensor) -> None:
    """Compute `x @ weight.T` into `out` with the kernel for very few rows."""
    x = x.float().contiguous()
    kernel, grain_size = kernels.compiled(kernels.dot_products), ceil_div(_WEIGHTS_PER_THREAD, weight.columns)
    run_tasks(kernel, weight.rows, grain_size, *weight, x.data_ptr(), x.shape[0], out.data_ptr())


def _panel_products(x: Tensor, weight: kernels.Weight, out: Tensor, transpose: bool) -> None:
    """Choose the panel size, allocate scratch memory, and compute the product into `out`."""
    packed = _pack(x)
    # The width is a multiple of LANES and STRIP. Wider panels read `x` less often, but every thread needs several.
    width = 192 if out.shape[1] >= 1024 * torch.get_num_threads() and x.shape[0] > 2 * LANES else 96
    step = kernels.PANEL_COLUMNS if transpose else 128
    if transpose and x.shape[0] <= 2 * LANES:
        width = 2 * kernels.STRIP  # The panel then stays in the L1 cache.
    threads = min(torch.get_num_threads(), ceil_div(out.shape[1], width))
    floats = (width if transpose else step) * kernels.PANEL_STRIDE // kernels.FLOAT + packed.shape[0] * width * LANES
    # The first cache line holds the counter. The rest is zeroed because stale subnormals would slow the last strip.
    scratch = out.new_zeros(LANES + threads * floats)
    run_tasks(
        kernels.compiled(kernels.panel_products),
        threads,
        1,
        *(*weight, packed.data_ptr(), x.shape[0], out.data_ptr()),
        *(transpose, width, step, scratch.data_ptr(), scratch.data_ptr() + kernels.VECTOR, floats * kernels.FLOAT),
    )


def _pack(x: Tensor) -> Tensor:
    """Rearrange `x` to float32 [packs, depth, 16 rows], padding the last pack with zeros."""
    if x.shape[0] % LANES:
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[0] % LANES))
    by_pack = x.reshape(-1, LANES, x.shape[1]).mT
    return x.new_empty(by_pack.shape, dtype=torch.float32).copy_(by_pack)


def _is_supported(codes: Tensor, block: Block) -> bool:
    """Return whether the kernels support this weight and block size on this CPU."""
    columns = codes.shape[1]
    whole_vectors = block[1] == columns or (block[1] >= LANES and is_power_of_two(block[1]))
    return whole_vectors and columns % LANES == 0 and _has_float16_conversion()


@cache
def _has_float16_conversion() -> bool:
    arm = platform.machine().lower() in ("arm64", "aarch64")
    return arm or bool(torch.cpu.get_capabilities().get("f16c"))


def _kernel_operands(codes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes with contiguous rows, and contiguous float32 scales."""
    return codes if codes.stride(1) == 1 else codes.contiguous(), float_scales(grid).contiguous()


def _describe(codes: Tensor, grid: Tensor, block: Block) -> kernels.Weight:
    return kernels.Weight(
        codes.data_ptr(),
        codes.stride(0),
        codes.shape[0],
        codes.shape[1],
        codes.dtype == torch.float8_e4m3fn,
        grid.data_ptr(),
        grid.shape[1],
        block[0],
        (block[1] - 1).bit_length(),
    )
