"""Taking FP8 weights through transformers' conversions, which stack, join, split and transpose tensors.

The codes go through as they are. The scales follow, first repeated until no block can be cut, and then thinned
again. No weight changes its value.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..layout import Block, float_scales, grid_shape
from ..private_api import only_move_rows
from ..quantized import Quantized


def rearranged(
    weights: Mapping[str, Quantized],
    convert: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    conversions: Iterable[Any],
) -> dict[str, Quantized]:
    """`convert` applies some of `transforms`."""
    codes = convert({name: weight.codes for name, weight in weights.items()})
    untouched = {id(weight.codes): weight for weight in weights.values()}
    if all(id(tensor) in untouched for tensor in codes.values()):
        return {name: untouched[id(tensor)] for name, tensor in codes.items()}

    blocks = {weight.block for weight in weights.values()}
    widths = {weight.codes.shape[-1] for weight in weights.values()}
    keeps_rows = only_move_rows(conversions) and widths == {tensor.shape[-1] for tensor in codes.values()}
    fine = (1, math.gcd(*(columns for _, columns in blocks)) if keeps_rows else 1)
    is_mixed = len({weight.grid.dtype for weight in weights.values()}) > 1
    grids = {name: weight.reblocked(fine).grid for name, weight in weights.items()}
    grids = convert({name: float_scales(grid) for name, grid in grids.items()} if is_mixed else grids)

    # Some conversions squeeze away a grid's dimension of 1.
    grids = {name: grid.reshape(grid_shape(codes[name].shape, fine)) for name, grid in grids.items()}

    side = math.lcm(*(side for block in blocks for side in block))
    coarsest = (math.lcm(*(block[0] for block in blocks)), fine[1]) if keeps_rows else (side, side)
    return {name: _thinned(Quantized(codes[name].contiguous(), grids[name], fine), coarsest) for name in codes}


def _thinned(weight: Quantized, coarsest: Block) -> Quantized:
    """With the largest blocks that divide `coarsest`, and within which the scale does not change."""
    sides = []
    for dim, fine, most in zip((-2, -1), weight.block, coarsest, strict=True):
        lines = weight.grid.movedim(dim, 0).flatten(1)
        changes = torch.nonzero((lines[1:] != lines[:-1]).any(1))[:, 0] + 1 if fine < most else torch.empty(0)
        sides.append(math.gcd(most, *(place * fine for place in changes.tolist())))
    thinned = weight.reblocked((sides[0], sides[1]))
    return thinned._replace(grid=thinned.grid.contiguous())
