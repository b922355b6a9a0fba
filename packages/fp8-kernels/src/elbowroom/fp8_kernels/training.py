"""Letting transformers' Trainer take an FP8 model."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .checkpoint.config import read_layout
from .layers.storage import FP8Module
from .layout import is_fp8
from .private_api import clone_module, wrap_trainer_validation


@contextmanager
def allow_fp8_training() -> Iterator[None]:
    with wrap_trainer_validation(_validate):
        yield


def _validate(validate: Callable[[Any], None], model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or not _is_fp8_config(quantizer.quantization_config):
        validate(model)
        return
    trainable = SimpleNamespace(is_trainable=True, quantization_config=quantizer.quantization_config)
    validate(clone_module(model, {}, hf_quantizer=trainable))
    _check_gradients_pass(model)


def _is_fp8_config(config: Any) -> bool:
    method = getattr(config.quant_method, "value", config.quant_method)
    try:
        settings = json.loads(config.to_json_string(use_diff=False)) if method == "compressed-tensors" else {}
        read_layout(settings | {"quant_method": method})
    except ValueError:
        return False
    return True


def _check_gradients_pass(model: nn.Module) -> None:
    """Another library's FP8 layer may have no backward. Adapters below it would then learn from part of the loss."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and is_fp8(layer.weight) and not isinstance(layer, FP8Module):
            with torch.enable_grad():
                x = torch.zeros(1, layer.in_features, dtype=torch.bfloat16, device=layer.weight.device)
                if not layer(x.requires_grad_()).requires_grad:
                    raise ValueError(f"{name} passes no gradient back. Load the model with `load_fp8_model`.")
            return
