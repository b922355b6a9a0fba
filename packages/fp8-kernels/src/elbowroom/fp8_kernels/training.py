"""Training FP8 models with transformers' `Trainer`."""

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
    """Make `transformers.Trainer` accept an FP8 model with adapters, whichever library loaded it.

    Models from `quantize_model` and `load_fp8_model` do not need this. Older releases of transformers, such as 5.17,
    refuse to train FP8 models that they loaded themselves. `Trainer`'s other checks still apply, and it still refuses
    other quantization methods. The context can be nested.

    Returns:
        A context manager. Create the `Trainer` inside it.

    Raises:
        ValueError: From `Trainer(...)` inside the context, if the model's FP8 layers have no backward pass.
    """
    with wrap_trainer_validation(_validate):
        yield


def _validate(validate: Callable[[Any], None], model: Any) -> None:
    """Run `Trainer`'s check on the model, treating an FP8 quantizer as trainable."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None or not _is_fp8_config(quantizer.quantization_config):
        validate(model)
        return
    trainable = SimpleNamespace(is_trainable=True, quantization_config=quantizer.quantization_config)
    validate(clone_module(model, {}, hf_quantizer=trainable))
    _check_has_backward(model)


def _is_fp8_config(config: Any) -> bool:
    """Return whether a transformers quantization config describes a supported FP8 layout."""
    method = getattr(config.quant_method, "value", config.quant_method)
    try:
        settings = json.loads(config.to_json_string(use_diff=False)) if method == "compressed-tensors" else {}
        read_layout(settings | {"quant_method": method})
    except ValueError:
        return False
    return True


def _check_has_backward(model: nn.Module) -> None:
    """Raise if another library's FP8 layer has no backward, which would cut off earlier adapters' gradients."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and is_fp8(layer.weight) and not isinstance(layer, FP8Module):
            with torch.enable_grad():
                x = torch.zeros(1, layer.in_features, dtype=torch.bfloat16, device=layer.weight.device)
                if not layer(x.requires_grad_()).requires_grad:
                    raise ValueError(f"{name} has no backward pass. Load the model with `load_fp8_model`.")
            return
