"""An FP8 model's tensors, as the block layout stores them."""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..layers.storage import fp8_weights
from ..layout import Block, float_scales, naming, settle_layout
from ..private_api import default_conversions, remove_tied_weights, revert_conversions
from ..quantized import SCALE_SUFFIX, Quantized
from .rearrange import rearranged

logger = logging.getLogger(__name__)


def stored_form(
    model: Any, block: Block, conversions: list[Any] | None, given: dict[str, Tensor] | None
) -> tuple[dict[str, Tensor], Block]:
    """Under the names of the model's original checkpoint, and with the one block size that a config can state."""
    revert = partial(revert_conversions, model, conversions)
    if conversions is None:
        conversions = default_conversions(model)

    wide = dict(model.state_dict() if given is None else given)
    by_parent: dict[str, dict[str, Quantized]] = {}  # only siblings are ever joined
    for path, module, name in fp8_weights(model):
        if path in wide:
            with naming(path):
                codes, scales = wide.pop(path), wide.pop(path + SCALE_SUFFIX, None)
                weight = Quantized(codes, *settle_layout(codes, scales, module.block_sizes[name]))
            by_parent.setdefault(".".join(path.split(".")[:-2]), {})[path] = weight
    weights: dict[str, Quantized] = {}
    for siblings in by_parent.values():
        weights |= rearranged(siblings, revert, conversions)

    block = _common_block(block, list(weights.values()))
    exponents = all(weight.grid.dtype == torch.uint8 for weight in weights.values())
    # Ties are known by the model's own names, so they go before the renaming.
    tensors = revert(remove_tied_weights(model, wide))
    for name, weight in weights.items():
        grid = weight.reblocked(block).grid.detach()
        tensors[name] = weight.codes.detach()
        tensors[name + SCALE_SUFFIX] = grid if exponents else float_scales(grid)
    return tensors, block


def warn_of_stacks(fp8_tensors: Iterable[Tensor]) -> None:
    if any(tensor.ndim == 3 for tensor in fp8_tensors):
        logger.warning(
            "This checkpoint has stacked experts in FP8. Read it with `load_fp8_model`: plain transformers may drop "
            "their scales, and report them only as unexpected keys. To avoid that, `skip` the experts."
        )


def _common_block(block: Block, weights: list[Quantized]) -> Block:
    """The largest that divides `block` and every weight's own. Scales are repeated to fit it."""
    rows, columns = (
        math.gcd(block[dim], *(w.block[dim] for w in weights if w.block[dim] < w.codes.shape[dim])) for dim in (-2, -1)
    )
    if (rows, columns) == (1, 1) != block:
        raise ValueError(
            "This model's checkpoints store some weights transposed, or its layers have blocks with no common size, "
            "so saving would take a scale for every weight. Quantize it with `load_fp8_model`, or in square blocks."
        )
    return rows, columns


def block_layout_config(block: Block, wide_modules: Sequence[str], exponent_scales: bool = False) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": list(wide_modules),
        **({"scale_fmt": "ue8m0"} if exponent_scales else {}),
    }
