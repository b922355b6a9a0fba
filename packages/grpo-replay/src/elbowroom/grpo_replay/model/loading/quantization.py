"""How a checkpoint is quantized, or is to be, and which of a model's weights that covers."""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ...errors import InputError
from ..private_api import modules_kept_in_float32, optional_file

Quantization = dict[str, Any]

_FP8_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")  # fp8-kernels holds MXFP4 as FP8, with the same values.
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_BYTES_PER_WEIGHT = {"fp8": 9 / 8, "4-bit": 0.57, "8-bit": 1.0}  # These sizes include the scales.


def quantization_dict(quantization_config: Any) -> Quantization:
    """Convert a quantization config to a dict whose `quant_method` is a plain string. It is empty for None."""
    if not quantization_config:
        return {}
    settings = dict(quantization_config if isinstance(quantization_config, Mapping) else quantization_config.to_dict())
    if getattr(quantization_config, "dequantize", False):  # Mxfp4Config's dict leaves it out.
        settings["dequantize"] = True
    method = settings.get("quant_method")
    if method is None and {"quant_algo", "quantization"} & settings.keys():
        method = "modelopt"
    elif method is None and {"load_in_4bit", "load_in_8bit"} & settings.keys():
        method = "bitsandbytes"
    settings["quant_method"] = str(getattr(method, "value", method)).lower()
    return settings | settings["quantization"] if isinstance(settings.get("quantization"), dict) else settings


def stored_quantization(model_config: Any) -> Quantization:
    """Return the quantization that a model's config, or else its text config, declares."""
    found = (getattr(config, "quantization_config", None) for config in (model_config, model_config.get_text_config()))
    return quantization_dict(next(filter(None, found), None))


def modelopt_quantization(name: str, hub_options: Mapping[str, Any]) -> Quantization:
    """Read the quantization of an older ModelOpt export, which has a file of its own and nothing in config.json."""
    path = optional_file(name, "hf_quant_config.json", hub_options)
    try:
        return {} if path is None else quantization_dict({"quant_method": "modelopt"} | json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def quantized_format(settings: Quantization) -> str | None:
    """Return how the loaded weights are held: "fp8", "4-bit", "8-bit", or None if they are not quantized."""
    if not settings or settings.get("dequantize"):
        return None
    method, groups = settings["quant_method"], (settings.get("config_groups") or {}).values()
    formats = {(weights.get("type"), weights.get("num_bits")) for group in groups if (weights := group.get("weights"))}
    if method in _FP8_METHODS or formats == {("float", 8)} or settings.get("format") == "float-quantized":
        return "fp8"
    if method.startswith("modelopt") and re.fullmatch("(MX)?FP8.*", str(settings.get("quant_algo")).upper()):
        return "fp8"
    is_4_bit = settings.get("load_in_4bit") or settings.get("bits") == 4 or any(bits == 4 for _, bits in formats)
    return "4-bit" if is_4_bit else "8-bit"


def is_known_to_transformers(settings: Quantization) -> bool:
    """Tell whether transformers knows the method. It loads any other as if unquantized, without the scales."""
    return settings["quant_method"] in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING)


def quantized_sizes(model: Any, settings: Quantization) -> dict[int, int]:
    """Return the bytes of each weight that `settings` quantize, by `id`. `model` is a transformers meta model."""
    held_as, method = quantized_format(settings), settings.get("quant_method")
    if held_as is None:
        return {}
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if method == "bitsandbytes":
        given = settings.get("llm_int8_skip_modules")
        skipped = HfQuantizer.get_modules_to_not_convert(model, given, modules_kept_in_float32(model))
    else:
        skipped = [name for option in _SKIP_LISTS for name in settings.get(option) or ()]
    sizes: dict[int, int] = {}
    for name, module in model.named_modules():
        name = name.replace(".base_layer", "")
        # transformers gives bitsandbytes no subclass of a linear layer, such as a router.
        is_linear = type(module) is nn.Linear if method == "bitsandbytes" else isinstance(module, nn.Linear)
        is_linear |= type(module).__name__ == "Conv1D"
        weights: list[Tensor] = [module.weight] if is_linear and method != "mxfp4" else []
        if held_as == "fp8" and hasattr(module, "is_transposed"):  # Only FP8 covers stacked experts.
            weights = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
        if weights and not is_skipped(name, skipped) and (module is not head or method == "bitsandbytes"):
            size = 33 / 32 if method == "mxfp4" else _BYTES_PER_WEIGHT[held_as]
            sizes |= {id(weight): int(weight.numel() * size) for weight in weights if not weight.requires_grad}
    return sizes


def is_skipped(name: str, patterns: list[str]) -> bool:
    """Match a module's name against regular expressions, with or without `re:`, or shell patterns."""
    plain = [pattern.removeprefix("re:") for pattern in patterns if not pattern.startswith("*")]
    return any(fnmatchcase(name, pattern) for pattern in patterns) or not should_convert_module(name, plain)
