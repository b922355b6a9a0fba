"""Choosing a CPU kernel and preparing its operands. What no kernel covers goes to the reference."""

import platform
from functools import cache

import torch
from torch import Tensor

from ...layout import Block, float_scales, is_power_of_two, pieces
from .. import reference
from . import kernels
from .lanes import LANES
from .threads import run_tasks

quantize, gated, gated_backward = reference.quantize, reference.gated, reference.gated_backward

# Measured on a 4096 x 4096 weight, on two Zen 3 cores.
_MOST_DOT_ROWS = 3  # past this, one pass of 16 rows costs less than decoding for each row
_MOST_PACKED_ROWS = 512  # at a time, so that their sums stay in the L2 cache
_WORK_WORTH_A_THREAD = 2**16  # weights
_PANEL = 2**19  # weights that are dequantized at a time on the way to a narrower dtype


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    if not _is_covered(codes, block):
        reference.dequantize(codes, grid, block, out)
        return
    codes, grid = _readable(codes, grid)
    kernel, rows_worth_a_thread = kernels.compiled(kernels.dequantize_rows), _WORK_WORTH_A_THREAD // codes.shape[1] + 1
    if out.dtype == torch.float32:
        run_tasks(kernel, len(codes), rows_worth_a_thread, *_described(codes, grid, block), out.data_ptr(), 0)
        return
    step = min(_PANEL // codes.shape[1] + 1, len(codes))
    panel = out.new_empty((step, codes.shape[1]), dtype=torch.float32)
    for start in range(0, len(codes), step):
        count = min(step, len(codes) - start)
        run_tasks(kernel, count, rows_worth_a_thread, *_described(codes, grid, block), panel.data_ptr(), start)
        out[start : start + count] = panel[:count]


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    if x.dtype == torch.float64 or not _is_covered(codes, block):
        return reference.matmul(x, codes, grid, bias, block, transpose)
    codes, grid = _readable(codes, grid)  # these names keep the memory alive that `weight` points to
    weight = _described(codes, grid, block)
    out = x.new_empty((x.shape[0], codes.shape[0 if transpose else 1]), dtype=torch.float32)
    if transpose and x.shape[0] <= _MOST_DOT_ROWS and not (weight.columns | block[1]) % kernels.DOT_STEP:
        _dot_products(x, weight, out)
    elif x.shape[0] <= _MOST_PACKED_ROWS:
        _panel_products(x, weight, out, transpose)
    else:
        for rows, own in zip(x.split(_MOST_PACKED_ROWS), out.split(_MOST_PACKED_ROWS), strict=True):
            _panel_products(rows, weight, own, transpose)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    return matmul(reference.rounded_input(x), codes, grid, bias, block, True).to(x.dtype)


def _dot_products(x: Tensor, weight: kernels.Weight, out: Tensor) -> None:
    x = x.float().contiguous()
    kernel, rows_worth_a_thread = kernels.compiled(kernels.dot_products), pieces(_WORK_WORTH_A_THREAD, weight.columns)
    run_tasks(kernel, weight.rows, rows_worth_a_thread, *weight, x.data_ptr(), x.shape[0], out.data_ptr())


def _panel_products(x: Tensor, weight: kernels.Weight, out: Tensor, transpose: bool) -> None:
    packed = _packed(x)
    # A multiple of the lanes and of a strip. A wider panel reads `x` less often, if there are enough to share out.
    width = 192 if out.shape[1] >= 1024 * torch.get_num_threads() and x.shape[0] > 2 * LANES else 96
    step = kernels.PANEL_COLUMNS if transpose else 128
    if transpose and x.shape[0] <= 2 * LANES:
        width = 2 * kernels.STRIP  # the panel then stays in the L1 cache
    threads = min(torch.get_num_threads(), pieces(out.shape[1], width))
    floats = (width if transpose else step) * kernels.PANEL_STRIDE // kernels.FLOAT + packed.shape[0] * width * LANES
    # Zeros, for the counter in its first cache line, and as stale subnormals would slow a last strip.
    scratch = out.new_zeros(LANES + threads * floats)
    run_tasks(
        kernels.compiled(kernels.panel_products),
        threads,
        1,
        *(*weight, packed.data_ptr(), x.shape[0], out.data_ptr()),
        *(transpose, width, step, scratch.data_ptr(), scratch.data_ptr() + kernels.VECTOR, floats * kernels.FLOAT),
    )


def _packed(x: Tensor) -> Tensor:
    """[packs, depth, 16 rows] in float32, with zeros for the rows that the last pack lacks."""
    if x.shape[0] % LANES:
        x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[0] % LANES))
    by_pack = x.reshape(-1, LANES, x.shape[1]).mT
    return x.new_empty(by_pack.shape, dtype=torch.float32).copy_(by_pack)


def _is_covered(codes: Tensor, block: Block) -> bool:
    columns = codes.shape[1]
    whole_vectors = block[1] == columns or (block[1] >= LANES and is_power_of_two(block[1]))
    return whole_vectors and columns % LANES == 0 and _converts_float16()


@cache
def _converts_float16() -> bool:
    arm = platform.machine().lower() in ("arm64", "aarch64")
    return arm or bool(torch.cpu.get_capabilities().get("f16c"))


def _readable(codes: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    return codes if codes.stride(1) == 1 else codes.contiguous(), float_scales(grid).contiguous()


def _described(codes: Tensor, grid: Tensor, block: Block) -> kernels.Weight:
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
