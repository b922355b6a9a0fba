"""An FP8 weight together with its scales and block size."""

from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Block, ceil_div
from .ops import dequantize_fp8, quantize_fp8

SCALE_SUFFIX = "_scale_inv"
# This size changes SmolLM2-135M's predictions least (see docs/figures.md), and it divides common layer widths.
MODEL_BLOCK = (1, 32)


class Quantized(NamedTuple):
    """FP8 codes, their grid of scales (floats, or uint8 for e8m0) and their block size."""

    codes: Tensor
    grid: Tensor
    block: Block

    @classmethod
    def of(cls, weight: Tensor, block: Block) -> "Quantized":
        """Quantize a weight to e4m3."""
        return cls(*quantize_fp8(weight, block), block)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize_fp8(self.codes, self.grid, dtype, block_size=self.block)

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(self.codes.to(device), self.grid.to(device), self.block)

    def with_block(self, block: Block) -> "Quantized":
        """Return the same weight with another block size. No new block may span two different scales."""
        grid = self.grid
        for dim, old, new in zip((-2, -1), self.block, block, strict=True):
            if old != new:
                starts = torch.arange(ceil_div(self.codes.shape[dim], new), device=grid.device) * new
                grid = grid.index_select(dim, starts // old)
        return Quantized(self.codes, grid, block)
