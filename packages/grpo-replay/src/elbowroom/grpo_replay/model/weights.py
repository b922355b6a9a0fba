"""A model's trainable weights: listing them, loading them, and cloning the model around them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.sharding import shard_like
from ..errors import InputError
from .architecture import is_quantized


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def clone_model(model: Any) -> Any:
    """Copy a model's modules and trainable weights, and share its frozen ones. Under LoRA this costs one adapter."""
    shared = [weight for weight in model.parameters() if not weight.requires_grad]
    shared += model.buffers() if is_quantized(model) else ()  # The buffers hold the scales.
    shared += [vars(module).get("quant_state") for module in model.modules()]  # bitsandbytes keeps its scales there.
    return copy.deepcopy(model, {id(value): value for value in shared if value is not None})


def check_weights(stored: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Raise an `InputError` unless the stored tensors and the weights have the same names and shapes."""
    for name in sorted(stored.keys() | weights.keys()):
        shapes = [list(side[name].shape) if name in side else "not trained" for side in (stored, weights)]
        if shapes[0] != shapes[1]:
            raise InputError(f"{name} is {shapes[0]} in the checkpoint, and {shapes[1]} in this run.")


@torch.no_grad()
def load_weights(stored: dict[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Copy stored tensors into the weights. It empties `stored`, so that each is freed once it is copied."""
    check_weights(stored, weights)
    for name, weight in weights.items():
        weight.copy_(shard_like(stored.pop(name), weight))
