"""Frozen FP8 weights with LoRA, on GPU and CPU.

Start with `load_fp8_model` or `quantize_model`, add adapters with peft, and optionally call `fuse_lora`.
"""

from typing import TYPE_CHECKING, Any

from .layers.linear import FP8Linear
from .lora.fusion import fuse_lora
from .lora.parameters import get_lora_parameters
from .model.convert import dequantize_model, quantize_model
from .ops import dequantize_fp8, fp8_linear, quantize_fp8
from .training import allow_fp8_training

if TYPE_CHECKING:
    from .checkpoint.loading import load_fp8_model

__all__ = [
    "FP8Linear",
    "allow_fp8_training",
    "dequantize_fp8",
    "dequantize_model",
    "fp8_linear",
    "fuse_lora",
    "get_lora_parameters",
    "load_fp8_model",
    "quantize_fp8",
    "quantize_model",
]


def __getattr__(name: str) -> Any:
    if name != "load_fp8_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .checkpoint.loading import load_fp8_model  # This imports transformers, which imports triton.

    return load_fp8_model
