"""Telling transformers that a model is FP8, so that it saves, trains and refuses the right things."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config
from transformers.quantizers.base import HfQuantizer
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..layers.storage import dequantize_weights, fp8_weights
from ..layout import Block, is_fp8
from ..private_api import CONVERSIONS_ATTRIBUTE, QUANTIZED_CONFIG_ATTRIBUTE, saves_only_adapter
from .ddp import prepare_for_ddp
from .saving import block_layout_config, stored_form, warn_of_stacks
from .selection import is_matrix_module

_SAFE_CASTS = ("float", "half")  # transformers refuses these for any quantized model, and FP8 layers bear them


class FP8Quantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, block: Block, conversions: list[Any] | None) -> None:
        super().__init__(FineGrainedFP8Config(weight_block_size=block))
        self.block = block
        self.conversions = conversions  # between the checkpoint's tensors and the model's. None: the usual ones
        self.given_tensors: dict[str, Tensor] | None = None  # during a save

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """`save_pretrained` calls this before it writes the config."""
        if not any(fp8_weights(model)):  # merging has widened them all
            unmark_fp8(model)
        elif not saves_only_adapter(model):
            tensors, block = stored_form(model, self.block, self.conversions, self.given_tensors)
            warn_of_stacks(filter(is_fp8, tensors.values()))
            _describe(model, block)
            return tensors, {}
        return self.given_tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_weights(model, dtype)
        unmark_fp8(model)
        prepare_for_ddp(model)
        return model


def check_not_foreign(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, FP8Quantizer):
        raise ValueError(
            f"The model is quantized already, by {type(quantizer).__name__}. Read an FP8 checkpoint with "
            "`load_fp8_model`."
        )


def mark_fp8(model: Any, block: Block) -> None:
    unmark_fp8(model)
    model.hf_quantizer = FP8Quantizer(block, getattr(model, CONVERSIONS_ATTRIBUTE, None))
    setattr(model, CONVERSIONS_ATTRIBUTE, [])  # The quantizer applies them instead, because they ignore scales.
    model.is_quantized, model.quantization_method = True, model.hf_quantizer.quantization_config.quant_method
    for cast in _SAFE_CASTS:
        setattr(model, cast, partial(getattr(nn.Module, cast), model))
    model.save_pretrained = partial(_save_pretrained, model)
    _unshare_configs(model)
    for config in _configs(model):
        setattr(config, QUANTIZED_CONFIG_ATTRIBUTE, True)
    _describe(model, block)


def unmark_fp8(model: Any) -> None:
    if not isinstance(getattr(model, "hf_quantizer", None), FP8Quantizer):
        return
    setattr(model, CONVERSIONS_ATTRIBUTE, model.hf_quantizer.conversions)
    for name in ("hf_quantizer", "is_quantized", "quantization_method", "save_pretrained", *_SAFE_CASTS):
        vars(model).pop(name, None)
    for config in _configs(model):
        vars(config).pop(QUANTIZED_CONFIG_ATTRIBUTE, None)
        vars(config).pop("quantization_config", None)


def wide_module_names(model: nn.Module, fp8_names: set[str]) -> list[str]:
    """The modules that another loader would take for FP8 unless told."""
    owners = {name.rpartition(".")[0] for name in fp8_names}
    return [path for path, module in model.named_modules() if is_matrix_module(module) and path not in owners]


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    """transformers drops a caller's `state_dict` once there is a quantizer, so that is handed over here."""
    quantizer = model.hf_quantizer
    quantizer.given_tensors = args[1] if len(args) > 1 else options.get("state_dict")
    index = Path(save_directory, SAFE_WEIGHTS_INDEX_NAME)
    index_time = _modified_time(index)
    try:
        result = type(model).save_pretrained(model, save_directory, *args, **options)
    finally:
        quantizer.given_tensors = None
    if _modified_time(index) != index_time:
        # This save wrote shards. A single file from an earlier save would be loaded instead of them.
        index.with_name(SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    return result


def _modified_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _unshare_configs(model: Any) -> None:
    """Another model may have been built from the same config object."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            module.config = copies.get(id(config), config)


def _describe(model: Any, block: Block) -> None:
    weights = {path: module.quantized(name) for path, module, name in fp8_weights(model)}
    exponents = all(weight.grid.dtype == torch.uint8 for weight in weights.values())
    model.config.quantization_config = block_layout_config(block, wide_module_names(model, set(weights)), exponents)


def _configs(model: nn.Module) -> list[Any]:
    return [module.config for module in model.modules() if hasattr(type(module), "base_model_prefix")]
