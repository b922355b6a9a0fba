"""Registering a model as FP8 with transformers, so that `save_pretrained` and `Trainer` handle it correctly."""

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
from .saving import block_layout_config, checkpoint_tensors, warn_about_stacked_experts
from .selection import is_matrix_module

_SAFE_CASTS = ("float", "half")  # transformers refuses these on quantized models, but FP8 layers support them.


class FP8Quantizer(HfQuantizer):
    """The `hf_quantizer` of a model that this package quantized or loaded.

    Attributes:
        block: The preferred block size for saving.
        conversions: The conversions from checkpoint tensors to model tensors, or None for the default ones.
        state_dict_to_save: The `state_dict` argument of a running `save_pretrained` call.
    """

    is_trainable = True

    def __init__(self, block: Block, conversions: list[Any] | None) -> None:
        super().__init__(FineGrainedFP8Config(weight_block_size=block))
        self.block = block
        self.conversions = conversions
        self.state_dict_to_save: dict[str, Tensor] | None = None

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Return the tensors to save, and update the config. `save_pretrained` calls this before writing that."""
        if not any(fp8_weights(model)):  # Merging LoRA has dequantized every layer.
            unmark_fp8(model)
        elif not saves_only_adapter(model):
            tensors, block = checkpoint_tensors(model, self.block, self.conversions, self.state_dict_to_save)
            warn_about_stacked_experts(filter(is_fp8, tensors.values()))
            _update_config(model, block)
            return tensors, {}
        return self.state_dict_to_save, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Dequantize the model in place. `PreTrainedModel.dequantize` calls this."""
        dequantize_weights(model, dtype)
        unmark_fp8(model)
        prepare_for_ddp(model)
        return model


def check_no_other_quantizer(model: Any) -> None:
    """Raise if another library has quantized the model."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, FP8Quantizer):
        raise ValueError(f"{type(quantizer).__name__} has quantized the model already. For FP8, use `load_fp8_model`.")


def mark_fp8(model: Any, block: Block) -> None:
    """Attach an `FP8Quantizer` to a transformers model, and record the quantization in its config."""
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
    _update_config(model, block)


def unmark_fp8(model: Any) -> None:
    """Undo `mark_fp8`, if it was applied to the model."""
    if not isinstance(getattr(model, "hf_quantizer", None), FP8Quantizer):
        return
    setattr(model, CONVERSIONS_ATTRIBUTE, model.hf_quantizer.conversions)
    for name in ("hf_quantizer", "is_quantized", "quantization_method", "save_pretrained", *_SAFE_CASTS):
        vars(model).pop(name, None)
    for config in _configs(model):
        vars(config).pop(QUANTIZED_CONFIG_ATTRIBUTE, None)
        vars(config).pop("quantization_config", None)


def unquantized_module_names(model: nn.Module, fp8_names: set[str]) -> list[str]:
    """List the modules that are not FP8, but that another loader would assume to be."""
    owners = {name.rpartition(".")[0] for name in fp8_names}
    return [path for path, module in model.named_modules() if is_matrix_module(module) and path not in owners]


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **options: Any) -> Any:
    """Call `save_pretrained`, passing `state_dict` through the quantizer because transformers would drop it."""
    quantizer = model.hf_quantizer
    quantizer.state_dict_to_save = args[1] if len(args) > 1 else options.get("state_dict")
    index = Path(save_directory, SAFE_WEIGHTS_INDEX_NAME)
    index_time = _modified_time(index)
    try:
        result = type(model).save_pretrained(model, save_directory, *args, **options)
    finally:
        quantizer.state_dict_to_save = None
    if _modified_time(index) != index_time:
        # This save wrote shards. A single file from an earlier save would be loaded instead of them.
        index.with_name(SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    return result


def _modified_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _unshare_configs(model: Any) -> None:
    """Give the model a private copy of its config, which another model may share."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            module.config = copies.get(id(config), config)


def _update_config(model: Any, block: Block) -> None:
    """Write the model's `quantization_config`."""
    weights = {path: module.quantized(name) for path, module, name in fp8_weights(model)}
    exponents = all(weight.grid.dtype == torch.uint8 for weight in weights.values())
    skipped = unquantized_module_names(model, set(weights))
    model.config.quantization_config = block_layout_config(block, skipped, exponents)


def _configs(model: nn.Module) -> list[Any]:
    """Return the configs of the model and of its nested transformers models."""
    return [module.config for module in model.modules() if hasattr(type(module), "base_model_prefix")]
