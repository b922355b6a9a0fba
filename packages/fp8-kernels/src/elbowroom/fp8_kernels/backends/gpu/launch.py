"""Choosing a GPU kernel and its tiles.

Tiles are fixed, so that nothing is tuned in a user's run. Those for converting and for few rows were the fastest of
a sweep on an H200, with a 4096 x 4096 weight. The others were chosen from compiled code.
"""

import math
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layout import Block, grid_shape, pieces
from .. import reference
from . import convert, gates, products

_HEIGHT, _WIDTH = 16, 256  # of a tile that is converted: 32 weights for each thread
_FEW_ROWS = 16  # the tensor cores' smallest tile
_FEW_ROWS_OUTPUTS, _FEW_ROWS_STEP, _SLICES = 32, 128, 4  # 10.1 us, against 13.1 with no slices
_ONE_ROW_OUTPUTS, _ONE_ROW_STEP, _ONE_ROW_RUN = 2, 2048, 16  # 7.1 us
_FP8_ROWS, _FP8_OUTPUTS = 64, 128  # with fewer rows, sm_90 leaves its FP8 tensor cores
_SMALLEST_FP8_STEP = 32
_GATE_TILE = 2048


def quantize(weight: Tensor, block: Block, codes: Tensor, grid: Tensor) -> None:
    run = _run(block, weight.shape[1], _WIDTH)
    maxima = grid.new_empty(grid_shape(weight.shape, (1, run)))
    sizes = (*weight.shape, *weight.stride())
    _launch(convert.run_maxima, _tiles(weight), weight, maxima, *sizes, run, _HEIGHT, _WIDTH)
    grid.copy_(reference.scales_of(maxima, (block[0], pieces(block[1], run))))
    _launch(convert.quantize, _tiles(weight), weight, grid, _bytes(codes), *sizes, *block, run, _HEIGHT, _WIDTH)


def dequantize(codes: Tensor, grid: Tensor, block: Block, out: Tensor) -> None:
    _launch(
        convert.dequantize,
        _tiles(codes),
        _bytes(codes),
        *(grid.contiguous(), out, *codes.shape, *codes.stride()),
        *(*_format(codes), *block, _run(block, codes.shape[1], _WIDTH), _HEIGHT, _WIDTH),
    )


def matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block, transpose: bool) -> Tensor:
    if not transpose or len(x) > _FEW_ROWS or x.dtype.itemsize != 2:
        weight = x.new_empty(codes.shape)
        dequantize(codes, grid, block, weight)
        return F.linear(x, weight if transpose else weight.T, None if bias is None else bias.to(x.dtype))

    x, codes = _with_whole_rows(x), _with_whole_rows(codes)
    (outputs, depth), out = codes.shape, x.new_empty(len(x), len(codes))
    operands = x, _bytes(codes), grid.contiguous(), None if bias is None else bias.contiguous(), out
    weight_form = codes.stride(0), depth, *_format(codes), *block
    if len(x) == 1 and _run(block, depth, _ONE_ROW_RUN) == _ONE_ROW_RUN:
        step = min(_ONE_ROW_STEP, max(1 << (depth - 1).bit_length(), _ONE_ROW_RUN))
        tile = _ONE_ROW_RUN, _ONE_ROW_OUTPUTS, step
        _launch(
            products.one_row, pieces(outputs, _ONE_ROW_OUTPUTS), *operands, outputs, *weight_form, *tile, num_warps=2
        )
        return out
    _launch(
        products.few_rows,
        pieces(outputs, _FEW_ROWS_OUTPUTS),
        *operands,
        *(len(x), outputs, x.stride(0), *weight_form),
        *(_run(block, depth, _FEW_ROWS_STEP), _FEW_ROWS, _FEW_ROWS_OUTPUTS, _FEW_ROWS_STEP, _SLICES),
        num_stages=1 if torch.version.hip else 3,  # gfx942 has 64 KiB of shared memory
    )
    return out


def fp8_matmul(x: Tensor, codes: Tensor, grid: Tensor, bias: Tensor | None, block: Block) -> Tensor:
    (outputs, depth), x_block = codes.shape, reference.INPUT_BLOCK
    x_codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    x_grid = x.new_empty(grid_shape(x.shape, x_block), dtype=torch.float32)
    quantize(x, x_block, x_codes, x_grid)
    step = _run(block, depth, x_block[1])
    if step < _SMALLEST_FP8_STEP:
        rounded = torch.empty_like(x_codes, dtype=x.dtype)
        dequantize(x_codes, x_grid, x_block, rounded)
        return matmul(rounded, codes, grid, bias, block, True)

    codes, out = _with_whole_rows(codes), x.new_empty(len(x), outputs)
    _launch(
        products.both_fp8,
        pieces(len(x), _FP8_ROWS) * pieces(outputs, _FP8_OUTPUTS),
        *(_bytes(x_codes), x_grid, _bytes(codes), grid.contiguous(), None if bias is None else bias.contiguous(), out),
        *(len(x), outputs, codes.stride(0), depth),
        *(*_format(codes), x_block[1], *block, _FP8_ROWS, _FP8_OUTPUTS, step),
        num_warps=4 if torch.version.hip else 8,  # 256 threads
        num_stages=3,
    )
    return out


def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out, count = torch.empty_like(gate), gate.numel()
    _launch(gates.forward, pieces(count, _GATE_TILE), gate, up, out, count, activation, _GATE_TILE)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    grads, count = (torch.empty_like(gate), torch.empty_like(up)), gate.numel()
    _launch(gates.backward, pieces(count, _GATE_TILE), grad, gate, up, *grads, count, activation, _GATE_TILE)
    return grads


def _launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **options: int) -> None:
    # Triton launches on the current device, whichever one the tensors are on.
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        kernel[(programs,)](first, *arguments, enable_fp_fusion=True, **options)


@cache
def has_fp8_hardware(device: torch.device) -> bool:
    """gfx942's FP8 is another format, with another bias."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def _format(codes: Tensor) -> tuple[bool, bool]:
    return codes.dtype == torch.float8_e4m3fn, has_fp8_hardware(codes.device)


def _run(block: Block, columns: int, most: int) -> int:
    """How many neighbours in a row always share a scale: a power of two, up to `most`."""
    return most if block[1] >= columns else math.gcd(block[1], most)


def _tiles(matrix: Tensor) -> int:
    return math.prod(grid_shape(matrix.shape, (_HEIGHT, _WIDTH)))


def _with_whole_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _bytes(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8)
