"""Telling transformers that a model is FP8, so that it saves, trains and refuses the right things."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config
from transformers.quantizers.base import HfQuantizer

from ..checkpoint.config import block_layout_config
from ..checkpoint.saving import stored_form
from ..layers.storage import fp8_weights
from ..layout import Block
from .selection import is_matrix_module

_SAFE_CASTS = ("float", "half")  # transformers refuses these for any quantized model, and FP8 layers bear them


class FP8Quantizer(HfQuantizer):
    def __init__(self, block: Block, conversions: list[Any] | None) -> None:
        super().__init__(FineGrainedFP8Config(weight_block_size=block))
        self.block = block
        self.conversions = conversions  # between the checkpoint's tensors and the model's. None: the usual ones

    @property
    def is_trainable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config."""
        if not any(fp8_weights(model)):  # merging has widened them all
            unmark_fp8(model)
        elif not getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            tensors, block = stored_form(model, self.block, self.conversions)
            _describe(model, block)
            return tensors, {}
        return None, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        from .convert import dequantize_model

        return dequantize_model(model, dtype)


def check_not_foreign(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, FP8Quantizer):
        raise ValueError(
            f"The model is quantized already, by {type(quantizer).__name__}. Read an FP8 checkpoint with "
            "`load_fp8_model`."
        )


def mark_fp8(model: Any, block: Block) -> None:
    unmark_fp8(model)
    model.hf_quantizer = FP8Quantizer(block, getattr(model, "_weight_conversions", None))
    model._weight_conversions = []  # the quantizer applies them, as they know nothing of scales
    model.is_quantized, model.quantization_method = True, model.hf_quantizer.quantization_config.quant_method
    for cast in _SAFE_CASTS:
        setattr(model, cast, partial(getattr(nn.Module, cast), model))
    for config in _configs(model):
        config._is_quantized = True  # or flash attention would cast its input to a weight's dtype
    _describe(model, block)


def unmark_fp8(model: Any) -> None:
    if not isinstance(getattr(model, "hf_quantizer", None), FP8Quantizer):
        return
    model._weight_conversions = model.hf_quantizer.conversions
    for name in ("hf_quantizer", "is_quantized", "quantization_method", *_SAFE_CASTS):
        vars(model).pop(name, None)
    for config in _configs(model):
        vars(config).pop("_is_quantized", None)
        vars(config).pop("quantization_config", None)


def wide_module_names(model: nn.Module, fp8_names: set[str]) -> list[str]:
    """The modules that another loader would take for FP8 unless told."""
    owners = {name.rpartition(".")[0] for name in fp8_names}
    return [path for path, module in model.named_modules() if is_matrix_module(module) and path not in owners]


def _describe(model: Any, block: Block) -> None:
    weights = {path: module.quantized(name) for path, module, name in fp8_weights(model)}
    exponents = all(weight.grid.dtype == torch.uint8 for weight in weights.values())
    model.config.quantization_config = block_layout_config(block, wide_module_names(model, set(weights)), exponents)


def _configs(model: nn.Module) -> list[Any]:
    return [module.config for module in model.modules() if hasattr(type(module), "base_model_prefix")]
