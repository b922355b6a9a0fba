"""Reading the weights of a layer and its LoRA adapters from peft's wrapper."""

from typing import Any

import torch
from torch import Tensor

from ..layout import is_fp8
from ..private_api import is_lora_variant


def get_lora_parameters(proj: Any) -> tuple[Tensor, Tensor | None, Any, Tensor | None, Tensor | None, float | None]:
    """Return a linear layer's base weight and LoRA factors, where the adapter adds `scaling * x @ A.T @ B.T`.

    Args:
        proj: A peft LoRA layer, or a linear layer without an adapter.

    Returns:
        `(W, bias, quant_state, A, B, scaling)`. `W` is the base weight, `A` is [rank, in_features] and `B` is
        [out_features, rank]. `quant_state` is `weight_scale_inv` for an FP8 weight, the quantization state for a
        bitsandbytes weight, and otherwise None. The last three are None if adapters are absent, disabled or merged.
        Several active adapters are concatenated into one, whose rank is the sum of theirs.

    Raises:
        ValueError: If an FP8 weight has no scales, or an active adapter has a bias or is a variant such as DoRA.
    """
    base = getattr(proj, "base_layer", proj)
    weight = base.weight
    if is_fp8(weight):
        quant_state = getattr(base, "weight_scale_inv", None)
        if quant_state is None:
            raise ValueError(f"{type(base).__name__} has an FP8 `weight`, but its `weight_scale_inv` is missing.")
    else:
        quant_state = getattr(weight, "quant_state", None)
    frozen = weight, getattr(base, "bias", None), quant_state

    names = active_adapters(proj)
    if not names:
        return *frozen, None, None, None
    for name in names:
        if is_lora_variant(proj, name) or isinstance(getattr(proj.lora_B[name], "bias", None), Tensor):
            raise ValueError(f"The adapter {name!r} is a LoRA variant or has a bias, so it is more than `B @ A`.")
    if len(names) == 1:
        return *frozen, proj.lora_A[names[0]].weight, proj.lora_B[names[0]].weight, proj.scaling[names[0]]
    down = torch.cat([proj.lora_A[name].weight for name in names])
    return *frozen, down, torch.cat([proj.lora_B[name].weight * proj.scaling[name] for name in names], 1), 1.0


def active_adapters(proj: Any) -> list[str]:
    """Return the names of the adapters that currently add to the layer's output."""
    if getattr(proj, "disable_adapters", False) or getattr(proj, "merged", False) or not hasattr(proj, "lora_A"):
        return []
    return [name for name in proj.active_adapters if name in proj.lora_A]
