"""Letting transformers' Trainer take an FP8 model."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from .checkpoint.config import read_layout
from .layers.storage import FP8Module
from .layout import is_fp8


@contextmanager
def allow_fp8_training() -> Iterator[None]:
    """Inside, `Trainer(...)` accepts an FP8 model that has adapters, whichever library loaded it.

    Its other checks stay, and so does its refusal of other quantizations.
    """
    trainer: Any = import_module("transformers.trainer")
    previous = trainer.validate_quantization_for_training
    trainer.validate_quantization_for_training = partial(_validate, previous)
    try:
        yield
    finally:
        trainer.validate_quantization_for_training = previous


def _validate(validate: Callable[[Any], None], model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or not _is_fp8_config(quantizer.quantization_config):
        validate(model)
        return
    own = vars(model).get("hf_quantizer")  # None on a peft model, which passes the lookup on
    vars(model)["hf_quantizer"] = SimpleNamespace(is_trainable=True, quantization_config=quantizer.quantization_config)
    try:
        validate(model)
    finally:
        if own is None:
            del vars(model)["hf_quantizer"]
        else:
            vars(model)["hf_quantizer"] = own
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
