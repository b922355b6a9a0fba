"""Quantizing and dequantizing a model in place."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from ..layers.adapters import check_adapter, prepare_wrapper
from ..layers.storage import dequantize_weights, fp8_weights
from ..layout import COMPUTE_DTYPES, check_dtype, prefix_errors, validate_block
from ..quantized import MODEL_BLOCK, Quantized
from .ddp import prepare_for_ddp
from .selection import pretrained_model, select_slots

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, *, block_size: Sequence[int] = MODEL_BLOCK, skip: Sequence[str] = ()) -> Model:
    """Quantize the weights of a model's linear layers and experts to FP8 in place, and freeze them.

    Embeddings, heads, routers, tied weights and modules that the model keeps in float32 stay unquantized.
    If this raises, the model is unchanged.

    Args:
        model: Any module, with or without LoRA adapters.
        block_size: The (rows, columns) of a weight that share a scale. vLLM needs (128, 128).
        skip: The modules to leave unquantized. A pattern matches whole parts of a module's path and may have
            wildcards, as in "down_proj", "layers.0" or "layers.*.mlp".

    Returns:
        The same model.

    Raises:
        TypeError: If a weight is not float16, bfloat16, float32 or float64.
        ValueError: If nothing can be quantized, `block_size` is invalid, a `skip` pattern matches nothing, a weight is
            not finite or is on the meta device, an adapter is unsupported, or another library quantized the model.
    """
    block, slots = validate_block(block_size), select_slots(model, skip)
    is_fp8_already, pretrained = any(fp8_weights(model)), pretrained_model(model)
    if pretrained is not None:
        from .quantizer import check_no_other_quantizer, mark_fp8

        check_no_other_quantizer(pretrained)
    if not slots and not is_fp8_already:
        raise ValueError(f"{type(model).__name__} has no linear layer or experts that can be quantized.")
    wrappers: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_base_layer")]
    bases = {slot.module for slot in slots.values()}
    wrappers = [wrapper for wrapper in wrappers if wrapper.get_base_layer() in bases]
    for wrapper in wrappers:
        check_adapter(wrapper)
    for name, slot in slots.items():
        with prefix_errors(name):
            _check_weight(getattr(slot.module, slot.name))

    for slot in slots.values():
        slot.fill(Quantized.of(getattr(slot.module, slot.name), block))
    for wrapper in wrappers:
        prepare_wrapper(wrapper)
    if pretrained is not None:
        mark_fp8(pretrained, block)
    prepare_for_ddp(model)
    return model


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turn every FP8 layer of a model back into its original class, in place. The weights stay frozen.

    Args:
        model: A model from `quantize_model` or `load_fp8_model`.
        dtype: The dtype to cast the whole model to. By default, each layer uses its `compute_dtype`.

    Returns:
        The same model.

    Raises:
        TypeError: If `dtype` is not float16, bfloat16, float32 or float64.
    """
    dequantize_weights(model, dtype)
    if (pretrained := pretrained_model(model)) is not None:
        from .quantizer import unmark_fp8

        unmark_fp8(pretrained)
    prepare_for_ddp(model)
    return model


def _check_weight(weight: torch.Tensor) -> None:
    """Raise if the weight cannot be quantized."""
    check_dtype("weight", weight.dtype, COMPUTE_DTYPES)
    if weight.is_meta:
        raise ValueError("it is on the meta device and has no values. Use `load_fp8_model`, which quantizes on load.")
    if weight.numel() and not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        raise ValueError("it has values that are NaN or infinite, so it cannot be quantized.")
