"""Refusing models, adapters and weight formats that cannot train together, before anything is loaded."""

import logging
from contextlib import suppress
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ...config.settings import LoadingSettings
from ...errors import InputError
from ..architecture import adapter_config, is_quantized, unwrapped
from .quantization import Quantization, is_known_to_transformers, quantized_format, stored_quantization
from .spec import ModelSpec

logger = logging.getLogger(__name__)


def check_can_train(source: ModelSpec | nn.Module, settings: LoadingSettings, peft_config: Any) -> None:
    """Raise an `InputError` that names the cause if this model cannot be trained with these options."""
    if isinstance(source, ModelSpec):
        model_config, adapter, held_as = source.config, source.adapter_config, source.quantized_format
        if held_as not in (None, "fp8") and not is_known_to_transformers(source.quantization):
            raise InputError(
                f"{source.name} is quantized by {_method_of(source.quantization)}, whose scales nothing here can "
                "apply. Use the unquantized checkpoint, or an FP8 one."
            )
    else:
        _check_has_language_head(source)
        _check_scales_are_applied(source)
        _warn_of_text_only_class(unwrapped(source))
        model_config, adapter = source.config, adapter_config(source)
        held_as = quantized_format(stored_quantization(model_config)) if is_quantized(source) else None
    if getattr(model_config, "is_encoder_decoder", False):
        raise InputError(f"{model_config.model_type} is an encoder-decoder. Only causal language models train.")
    if "reference_sliding_attention" in (getattr(model_config.get_text_config(), "layer_types", None) or ()):
        raise InputError(f"{model_config.model_type} attends to other tokens as it decodes than in a plain forward.")
    if model_config.model_type == "reformer" and settings.disable_dropout:
        raise InputError("reformer's layers have no backward in eval mode, which `disable_dropout` needs.")
    if peft_config is not None and adapter is not None:
        raise InputError("The model has an adapter already. Train that, with no `peft_config` or LoRA options.")
    if settings.fp8 and held_as not in (None, "fp8"):
        raise InputError(f"`fp8` and {held_as} quantization are two ways to hold the frozen weights. Choose one.")
    if settings.weight_budget is not None and held_as not in (None, "fp8"):
        raise InputError(f"`weight_budget` streams plain or FP8 weights, and these are {held_as}.")
    if settings.fsdp and held_as:
        raise InputError("`fsdp` cannot be used with quantized weights.")
    if (adapter := adapter or peft_config) is not None:
        if adapter.is_prompt_learning:
            raise InputError("Prompt-learning adapters are not supported. Use LoRA, or another weight adapter.")
    elif settings.fp8 or held_as:
        what = "`fp8`" if settings.fp8 else "Quantized"
        raise InputError(f"{what} weights cannot be trained. Pass a `peft_config` to train an adapter.")


def _method_of(quantization: Quantization) -> str:
    return " ".join(filter(None, [quantization["quant_method"], quantization.get("quant_algo")]))


def _check_scales_are_applied(model: Any) -> None:
    """Refuse a loaded model whose quantization transformers has ignored, or cannot backpropagate through."""
    if not (quantization := stored_quantization(model.config)):
        return
    if not is_quantized(model) and not is_known_to_transformers(quantization):
        raise InputError(
            f"This model's checkpoint is quantized by {_method_of(quantization)}, and transformers loaded it without "
            "its scales. Pass its name or folder instead."
        )
    if is_quantized(model) and quantization["quant_method"] == "mxfp4":
        raise InputError("transformers' MXFP4 kernels have no backward. Pass the model's name or folder instead.")


def _warn_of_text_only_class(model: Any) -> None:
    """Warn if the caller has loaded a multimodal checkpoint with its text-only class."""
    if not model.name_or_path or model.config.get_text_config() is not model.config:
        return
    with suppress(OSError, ValueError):  # Its checkpoint may be gone.
        stored, _ = PreTrainedConfig.get_config_dict(model.name_or_path, local_files_only=True)
        if "text_config" in stored and (named := stored.get("architectures")) and type(model).__name__ not in named:
            logger.warning(
                "This %s is the text part of a %s, which is the class that other tools load. An adapter trained on "
                "it does nothing there, and a full save has no towers. Pass the model's name instead.",
                *(type(model).__name__, named[0]),
            )


def _check_has_language_head(model: nn.Module) -> None:
    """Refuse a model with a value head, or with no language-model head."""
    base = unwrapped(model)
    if hasattr(base, "v_head"):
        raise InputError("GRPO has no critic, so it cannot train a value head. Pass the model's `pretrained_model`.")
    if not isinstance(base, PreTrainedModel) or base.get_output_embeddings() is None:
        raise InputError(f"{type(base).__name__} is not a transformers model with a language-model head.")
