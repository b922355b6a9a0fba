"""Between a wide model and an FP8 one, in place."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from ..layers.adapters import check_adapter, prepare_wrapper
from ..layers.storage import dequantize_weights, fp8_weights
from ..layout import WIDE_DTYPES, check_dtype, checked_block, naming
from ..quantized import MODEL_BLOCK, Quantized
from .ddp import prepare_for_ddp
from .selection import chosen_slots, pretrained_model

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, *, block_size: Sequence[int] = MODEL_BLOCK, skip: Sequence[str] = ()) -> Model:
    """Put the weights of linear layers and experts in FP8, and freeze them. Gives the same model back.

    Heads, embeddings, routers and tied weights stay wide. So does what `skip` names, by parts of its path:
    "down_proj", "layers.0" or "layers.*.mlp". If it raises, the model is as it was.
    """
    block, slots = checked_block(block_size), chosen_slots(model, skip)
    is_fp8_already, pretrained = any(fp8_weights(model)), pretrained_model(model)
    if pretrained is not None:
        from .quantizer import check_not_foreign, mark_fp8

        check_not_foreign(pretrained)
    if not slots and not is_fp8_already:
        raise ValueError(f"{type(model).__name__} has no linear layer or experts that can be quantized.")
    wrappers = [module for module in model.modules() if hasattr(type(module), "get_base_layer")]
    bases = {slot.module for slot in slots.values()}
    wrappers = [wrapper for wrapper in wrappers if wrapper.get_base_layer() in bases]  # type: ignore[operator]
    for wrapper in wrappers:
        check_adapter(wrapper)
    for name, slot in slots.items():
        with naming(name):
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
    """Make every FP8 layer a wide one again, with a frozen weight. `dtype` casts the whole model."""
    dequantize_weights(model, dtype)
    if (pretrained := pretrained_model(model)) is not None:
        from .quantizer import unmark_fp8

        unmark_fp8(pretrained)
    prepare_for_ddp(model)
    return model


def _check_weight(weight: torch.Tensor) -> None:
    check_dtype("weight", weight.dtype, WIDE_DTYPES)
    if weight.is_meta:
        raise ValueError("it is on the meta device, and has no values. `load_fp8_model` quantizes while it loads.")
    if weight.numel() and not torch.stack(weight.detach().aminmax()).float().isfinite().all():
        raise ValueError("it has values that are NaN or infinite, so it cannot be quantized.")
