"""Applying transformers' weight conversions, which stack, join, split and transpose tensors, to FP8 weights.

The codes are converted directly. The scales are first repeated into blocks so small that no conversion can cut one,
then converted, and then merged into larger blocks again. No weight changes its value.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..layout import Block, float_scales, grid_shape
from ..private_api import only_move_rows
from ..quantized import Quantized


def rearrange(
    weights: Mapping[str, Quantized],
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    conversions: Iterable[Any],
) -> dict[str, Quantized]:
    """Apply `convert`, which runs some of `conversions`, to the codes and scales of FP8 weights."""
    codes = convert({name: weight.codes for name, weight in weights.items()})
    untouched = {id(weight.codes): weight for weight in weights.values()}
    if all(id(tensor) in untouched for tensor in codes.values()):
        return {name: untouched[id(tensor)] for name, tensor in codes.items()}

    blocks = {weight.block for weight in weights.values()}
    widths = {weight.codes.shape[-1] for weight in weights.values()}
    keeps_rows = only_move_rows(conversions) and widths == {tensor.shape[-1] for tensor in codes.values()}
    fine = (1, math.gcd(*(columns for _, columns in blocks)) if keeps_rows else 1)
    is_mixed = len({weight.grid.dtype for weight in weights.values()}) > 1
    grids = {name: weight.with_block(fine).grid for name, weight in weights.items()}
    grids = convert({name: float_scales(grid) for name, grid in grids.items()} if is_mixed else grids)

    # Some conversions squeeze away a grid's dimension of 1.
    grids = {name: grid.reshape(grid_shape(codes[name].shape, fine)) for name, grid in grids.items()}

    side = math.lcm(*(side for block in blocks for side in block))
    coarsest = (math.lcm(*(block[0] for block in blocks)), fine[1]) if keeps_rows else (side, side)
    return {name: _coarsen(Quantized(codes[name].contiguous(), grids[name], fine), coarsest) for name in codes}


def _coarsen(weight: Quantized, coarsest: Block) -> Quantized:
    """Return the weight with the largest block size that divides `coarsest` and has one scale per block."""
    sides = []
    for dim, fine, limit in zip((-2, -1), weight.block, coarsest, strict=True):
        lines = weight.grid.movedim(dim, 0).flatten(1)
        changes = torch.nonzero((lines[1:] != lines[:-1]).any(1))[:, 0] + 1 if fine < limit else torch.empty(0)
        sides.append(math.gcd(limit, *(index * fine for index in changes.tolist())))
    coarse = weight.with_block((sides[0], sides[1]))
    return coarse._replace(grid=coarse.grid.contiguous())
