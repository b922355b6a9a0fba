"""Converting an FP8 model's tensors and config to the block layout that checkpoints store."""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..layers.storage import fp8_weights
from ..layout import Block, float_scales, prefix_errors, validate_layout
from ..private_api import default_conversions, remove_tied_weights, revert_conversions
from ..quantized import SCALE_SUFFIX, Quantized
from .rearrange import rearrange

logger = logging.getLogger(__name__)


def checkpoint_tensors(
    model: Any, block: Block, conversions: list[Any] | None, state_dict: dict[str, Tensor] | None
) -> tuple[dict[str, Tensor], Block]:
    """Return the tensors to save, under the original checkpoint's names, and the block size that they all use."""
    revert = partial(revert_conversions, model, conversions)
    if conversions is None:
        conversions = default_conversions(model)

    unquantized = dict(model.state_dict() if state_dict is None else state_dict)
    by_parent: dict[str, dict[str, Quantized]] = {}  # Conversions only join weights of sibling modules.
    for path, module, name in fp8_weights(model):
        if path in unquantized:
            with prefix_errors(path):
                codes, scales = unquantized.pop(path), unquantized.pop(path + SCALE_SUFFIX, None)
                weight = Quantized(codes, *validate_layout(codes, scales, module.block_sizes[name]))
            by_parent.setdefault(".".join(path.split(".")[:-2]), {})[path] = weight
    weights: dict[str, Quantized] = {}
    for siblings in by_parent.values():
        weights |= rearrange(siblings, revert, conversions)

    block = _common_block(block, list(weights.values()))
    exponents = all(weight.grid.dtype == torch.uint8 for weight in weights.values())
    # Tied weights are listed under the model's names, so remove them before renaming.
    tensors = revert(remove_tied_weights(model, unquantized))
    for name, weight in weights.items():
        grid = weight.with_block(block).grid.detach()
        tensors[name] = weight.codes.detach()
        tensors[name + SCALE_SUFFIX] = grid if exponents else float_scales(grid)
    return tensors, block


def warn_about_stacked_experts(fp8_tensors: Iterable[Tensor]) -> None:
    """Warn if any FP8 tensor is a 3-D stack, which plain transformers may load without its scales."""
    if any(tensor.ndim == 3 for tensor in fp8_tensors):
        logger.warning(
            "This checkpoint has stacked experts in FP8. Load it with `load_fp8_model`: plain transformers may drop "
            "their scales, and report them only as unexpected keys. To avoid that, `skip` the experts."
        )


def _common_block(block: Block, weights: list[Quantized]) -> Block:
    """Return the largest block size that divides `block` and the block size of every weight."""
    rows, columns = (
        math.gcd(block[dim], *(w.block[dim] for w in weights if w.block[dim] < w.codes.shape[dim])) for dim in (-2, -1)
    )
    if (rows, columns) == (1, 1) != block:
        raise ValueError(
            "This model's checkpoints store some weights transposed, or its layers have blocks with no common size, "
            "so saving would take a scale for every weight. Quantize it with `load_fp8_model`, or in square blocks."
        )
    return rows, columns


def block_layout_config(block: Block, skipped: Sequence[str], exponent_scales: bool = False) -> dict[str, Any]:
    """Build the `quantization_config` of a checkpoint in the block layout."""
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": list(skipped),
        **({"scale_fmt": "ue8m0"} if exponent_scales else {}),
    }
