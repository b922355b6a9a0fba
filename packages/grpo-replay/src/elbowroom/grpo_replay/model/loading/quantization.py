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
_BYTES_PER_WEIGHT = {"fp8": 9 / 8, "4-bit": 0.57, "8-bit": 1.0}  # with its scales


def quantization_dict(quantization_config: Any) -> Quantization:
    """A quantization config as a dict, whose `quant_method` is plain text. It is empty for None."""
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
    configs = model_config, model_config.get_text_config()
    return quantization_dict(next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None))


def modelopt_quantization(name: str, hub_options: Mapping[str, Any]) -> Quantization:
    """ModelOpt's older exports say nothing in config.json, and have a file of their own."""
    path = optional_file(name, "hf_quant_config.json", hub_options)
    try:
        return {} if path is None else quantization_dict({"quant_method": "modelopt"} | json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from None


def quantized_format(settings: Quantization) -> str | None:
    """How the loaded weights are held: "fp8", "4-bit", "8-bit", or None where they are not quantized."""
    if not settings or settings.get("dequantize"):
        return None
    method, groups = settings["quant_method"], (settings.get("config_groups") or {}).values()
    formats = {(each["weights"].get("type"), each["weights"].get("num_bits")) for each in groups if each.get("weights")}
    if method in _FP8_METHODS or formats == {("float", 8)} or settings.get("format") == "float-quantized":
        return "fp8"
    if method.startswith("modelopt") and re.fullmatch("(MX)?FP8.*", str(settings.get("quant_algo")).upper()):
        return "fp8"
    is_4_bit = settings.get("load_in_4bit") or settings.get("bits") == 4 or any(bits == 4 for _, bits in formats)
    return "4-bit" if is_4_bit else "8-bit"


def is_known_to_transformers(settings: Quantization) -> bool:
    """transformers loads any other checkpoint as if it were not quantized, without its scales."""
    return settings["quant_method"] in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING)


def quantized_sizes(model: Any, settings: Quantization) -> dict[int, int]:
    """By `id`, the bytes of each weight that `settings` quantize. `model` is a transformers one with no weights."""
    narrowing, method = quantized_format(settings), settings.get("quant_method")
    if narrowing is None:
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
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        weights: list[Tensor] = [module.weight] if is_linear and method != "mxfp4" else []
        if narrowing == "fp8" and hasattr(module, "is_transposed"):  # Only FP8 covers stacked experts.
            weights = [each for each in module.parameters(recurse=False) if each.ndim == 3]
        if weights and not _is_skipped(name, skipped) and (module is not head or method == "bitsandbytes"):
            size = 33 / 32 if method == "mxfp4" else _BYTES_PER_WEIGHT[narrowing]
            sizes |= {id(each): int(each.numel() * size) for each in weights if not each.requires_grad}
    return sizes


def _is_skipped(name: str, patterns: list[str]) -> bool:
    """Tools write regular expressions, with or without `re:`, or shell patterns."""
    plain = [each.removeprefix("re:") for each in patterns if not each.startswith("*")]
    return any(fnmatchcase(name, each) for each in patterns) or not should_convert_module(name, plain)
