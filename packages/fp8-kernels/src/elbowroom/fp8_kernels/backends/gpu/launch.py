"""The GPU back end's entry points. They choose a Triton kernel and its tile sizes.

Tile sizes are fixed, so nothing is autotuned during a user's run. The sizes for conversion and for few rows were the
fastest in a sweep on an H200 with a 4096 x 4096 weight. The others were chosen by inspecting the compiled code.
"""

import math
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import Block, ceil_div, grid_shape
from .. import reference
from . import convert, gates, products

_HEIGHT, _WIDTH = 16, 256  # A conversion tile of this size gives each thread 32 weights.
_FEW_ROWS = 16  # This is the tensor cores' smallest tile.
_FEW_ROWS_OUTPUTS, _FEW_ROWS_STEP, _SLICES = 32, 128, 4  # This took 10.1 us, and 13.1 us without slices.
_ONE_ROW_OUTPUTS, _ONE_ROW_STEP, _ONE_ROW_RUN = 2, 2048, 16  # This took 7.1 us.
_FP8_ROWS, _FP8_OUTPUTS = 64, 128  # With fewer rows, sm_90 does not use its FP8 tensor cores.
_SMALLEST_FP8_STEP = 32
_GATE_TILE = 2048


def quantize(weight: Tensor, block: Block, codes: Tensor, grid: Tensor) -> None:
    run = _run_length(block, weight.shape[1], _WIDTH)
    maxima = grid.new_empty(grid_shape(weight.shape, (1, run)))
    sizes = (*weight.shape, *weight.stride())
    _launch(convert.run_maxima, _tiles(weight), weight, maxima, *sizes, run, _HEIGHT, _WIDTH)
    grid.copy_(reference.block_scales(maxima, (block[0], ceil_div(block[1], run))))
    _launch(convert.quantize, _tiles(weight), weight, grid, _bytes(codes), *sizes, *block, run, _HEIGHT, _WIDTH)


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    sizes, tile = (*codes.shape, *codes.stride()), (_run_length(block, codes.shape[1], _WIDTH), _HEIGHT, _WIDTH)
    operands = _bytes(codes), grid.contiguous(), out
    _launch(convert.dequantize, _tiles(codes), *operands, *sizes, *_format(codes), *block, *tile)


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    """Multiply up to 16 rows of 16-bit input directly from FP8. Otherwise dequantize, and call `F.linear`."""
    if not transpose or len(x) > _FEW_ROWS or x.dtype.itemsize != 2:
        weight = x.new_empty(codes.shape)
        dequantize(codes, grid, block, weight)
        return F.linear(x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype))

    x, codes = _contiguous_rows(x), _contiguous_rows(codes)
    (outputs, depth), out = codes.shape, x.new_empty(len(x), len(codes))
    operands = x, _bytes(codes), grid.contiguous(), None if bias is None else bias.contiguous(), out
    layout = codes.stride(0), depth, *_format(codes), *block
    if len(x) == 1 and _run_length(block, depth, _ONE_ROW_RUN) == _ONE_ROW_RUN:
        step = min(_ONE_ROW_STEP, max(1 << (depth - 1).bit_length(), _ONE_ROW_RUN))
        tile = _ONE_ROW_RUN, _ONE_ROW_OUTPUTS, step
        _launch(products.one_row, ceil_div(outputs, _ONE_ROW_OUTPUTS), *operands, outputs, *layout, *tile, num_warps=2)
        return out
    _launch(
        products.few_rows,
        ceil_div(outputs, _FEW_ROWS_OUTPUTS),
        *operands,
        *(len(x), outputs, x.stride(0), *layout),
        *(_run_length(block, depth, _FEW_ROWS_STEP), _FEW_ROWS, _FEW_ROWS_OUTPUTS, _FEW_ROWS_STEP, _SLICES),
        num_stages=1 if torch.version.hip else 3,  # gfx942 has only 64 KiB of shared memory.
    )
    return out


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    """Quantize `x` and multiply FP8 by FP8. Blocks that are too narrow for that use `matmul` on the rounded `x`."""
    (outputs, depth), x_block = codes.shape, reference.INPUT_BLOCK
    x_codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    x_grid = x.new_empty(grid_shape(x.shape, x_block), dtype=torch.float32)
    quantize(x, x_block, x_codes, x_grid)
    step = _run_length(block, depth, x_block[1])
    if step < _SMALLEST_FP8_STEP:
        rounded = torch.empty_like(x_codes, dtype=x.dtype)
        dequantize(x_codes, x_grid, x_block, rounded)
        return matmul(rounded, codes, grid, bias, block, True)

    codes, out = _contiguous_rows(codes), x.new_empty(len(x), outputs)
    _launch(
        products.both_fp8,
        ceil_div(len(x), _FP8_ROWS) * ceil_div(outputs, _FP8_OUTPUTS),
        *(_bytes(x_codes), x_grid, _bytes(codes), grid.contiguous(), None if bias is None else bias.contiguous(), out),
        *(len(x), outputs, codes.stride(0), depth),
        *(*_format(codes), x_block[1], *block, _FP8_ROWS, _FP8_OUTPUTS, step),
        num_warps=4 if torch.version.hip else 8,  # Both give 256 threads.
        num_stages=3,
    )
    return out


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out, count = torch.empty_like(gate), gate.numel()
    _launch(gates.forward, ceil_div(count, _GATE_TILE), gate, up, out, count, activation, _GATE_TILE)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grads, count = (torch.empty_like(gate), torch.empty_like(up)), gate.numel()
    _launch(gates.backward, ceil_div(count, _GATE_TILE), grad, gate, up, *grads, count, activation, _GATE_TILE)
    return grads


def _launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **options: int) -> None:
    # Triton launches on the current device, even if the tensors are on another one.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[(programs,)](first, *arguments, enable_fp_fusion=True, **options)


@cache
def has_fp8_hardware(device: torch.device) -> bool:
    """Return whether the GPU supports e4m3. gfx942 does not count, as its FP8 has a different exponent bias."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _format(codes: Tensor) -> tuple[bool, bool]:
    """Return the kernels' `E4M3` and `NATIVE` flags for a weight."""
    return codes.dtype == torch.float8_e4m3fn, has_fp8_hardware(codes.device)


def _run_length(block: Block, columns: int, limit: int) -> int:
    """Return how many adjacent weights in a row always share a scale, as a power of two up to `limit`."""
    return limit if block[1] >= columns else math.gcd(block[1], limit)


def _tiles(matrix: Tensor) -> int:
    return math.prod(grid_shape(matrix.shape, (_HEIGHT, _WIDTH)))


def _contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _bytes(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8)
