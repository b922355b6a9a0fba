"""An FP8 weight with all that it takes to read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Block, pieces
from .ops import dequantize_fp8, quantize_fp8

SCALE_SUFFIX = "_scale_inv"
# Of the sizes in docs/figures.md, this moves SmolLM2-135M's predictions least, and it divides the usual widths.
MODEL_BLOCK = (1, 32)


class Quantized(NamedTuple):
    codes: Tensor
    grid: Tensor  # of the codes' rank; float32, or uint8 for e8m0
    block: Block

    @classmethod
    def of(cls, weight: Tensor, block: Block) -> "Quantized":
        return cls(*quantize_fp8(weight, block), block)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize_fp8(self.codes, self.grid, dtype, block_size=self.block)

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(self.codes.to(device), self.grid.to(device), self.block)

    def reblocked(self, block: Block) -> "Quantized":
        """The same weight with other blocks. All that a new block covers must have one scale."""
        grid = self.grid
        for dim, old, new in zip((-2, -1), self.block, block, strict=True):
            if old != new:
                starts = torch.arange(pieces(self.codes.shape[dim], new), device=grid.device) * new
                grid = grid.index_select(dim, starts // old)
        return Quantized(self.codes, grid, block)
