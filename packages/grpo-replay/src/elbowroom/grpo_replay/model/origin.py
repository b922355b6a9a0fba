"""Where a named model lies and how it is to be loaded, from its configs alone."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import peft
import torch
from torch import nn
from transformers import AutoConfig
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file

from ..config import GRPOConfig
from ..types import InputError
from .hardware import Hardware, is_native

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | nn.Module

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_NOT_FOR_CONFIGS = ("device_map", "dtype", "quantization_config", "use_kernels")
_FP8_METHODS = ("fp8", "mxfp8", "fbgemm_fp8")


@dataclass(frozen=True)
class Origin:
    name: str  # of the base model
    options: dict[str, Any]  # for its `from_pretrained`, with a `dtype`
    config: Any
    adapter_name: str | None  # where the user named an adapter
    adapter_config: Any

    @property
    def narrowing(self) -> str | None:
        return narrowing_of(self.options.get("quantization_config") or stored_quantization(self.config))

    def has_safetensors(self) -> bool:
        hub = {name: self.options[name] for name in _HUB_OPTIONS if name in self.options}
        folder = f"{subfolder}/" if (subfolder := hub.pop("subfolder", "")) else ""
        if self.options.get("use_safetensors") is False or self.options.keys() & {"variant", "gguf_file"}:
            return False
        return any(has_file(self.name, f"{folder}model.safetensors{end}", **hub) for end in ("", ".index.json"))


def find_origin(
    source: ModelSource, config: GRPOConfig, hardware: Hardware, peft_config: Any, quantization_config: Any
) -> Origin | nn.Module:
    """A model that is loaded already comes back as it is."""
    if peft_config is not None and not isinstance(peft_config, peft.PeftConfig):
        raise TypeError(f"`peft_config` must be a peft config, not {type(peft_config).__name__}.")
    if isinstance(source, nn.Module):
        if config.model_init_kwargs or quantization_config is not None:
            logger.warning("The model is loaded already: `model_init_kwargs` and quantization do not apply.")
        return source
    name, options = os.fspath(source), _loading_options(config, hardware, quantization_config)
    adapter_name = adapter_config = None
    if find_adapter_config_file(name, **hub_options(config)) is not None:
        adapter_name, adapter_config = name, peft.PeftConfig.from_pretrained(name, **hub_options(config))
        if not (name := adapter_config.base_model_name_or_path or ""):
            raise InputError(f"The adapter in {source!r} names no base model. Load it yourself, and pass the object.")
        # The base is elsewhere, so it has not the adapter's revision or subfolder.
        options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    settings = {key: value for key, value in options.items() if key not in _NOT_FOR_CONFIGS}
    model_config = options.get("config") or AutoConfig.from_pretrained(name, **settings)
    is_frozen = peft_config is not None or adapter_config is not None
    options["dtype"] = _storage_dtype(options.get("dtype"), model_config, hardware, is_frozen)
    return Origin(name, options, model_config, adapter_name, adapter_config)


def hub_options(config: GRPOConfig) -> dict[str, Any]:
    return {key: value for key, value in (config.model_init_kwargs or {}).items() if key in _HUB_OPTIONS}


def stored_quantization(model_config: Any) -> Any:
    configs = model_config, model_config.get_text_config()
    return next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)


def narrowing_of(quantization: Any) -> str | None:
    """One of "fp8", "4-bit" and "8-bit", or None."""
    if not quantization:
        return None
    settings = quantization if isinstance(quantization, dict) else quantization.to_dict()
    if settings.get("quant_method") in _FP8_METHODS or settings.get("format") == "float-quantized":
        return "fp8"
    return "4-bit" if settings.get("load_in_4bit") or settings.get("bits") == 4 else "8-bit"


def usable_dtype(dtype: torch.dtype, hardware: Hardware) -> torch.dtype:
    return dtype if hardware.device.type != "cpu" or is_native(dtype, hardware.device) else torch.float32


def _loading_options(config: GRPOConfig, hardware: Hardware, quantization_config: Any) -> dict[str, Any]:
    options = {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
    options["dtype"] = options.get("dtype") or options.get("torch_dtype")
    options.pop("torch_dtype", None)
    # On a GPU, transformers 5.27 would fetch Hub kernels unasked, and fail to load where it cannot.
    options.setdefault("use_kernels", "kernel_config" in options)
    if quantization_config is not None:
        if "quantization_config" in options:
            raise InputError("`quantization_config` is given twice: to the trainer, and in `model_init_kwargs`.")
        options["quantization_config"] = quantization_config
    if hardware.device.type == "cuda" or "quantization_config" in options:
        options.setdefault("device_map", {"": hardware.device})
    return options


def _storage_dtype(wanted: Any, model_config: Any, hardware: Hardware, is_frozen: bool) -> torch.dtype:
    if wanted is None:  # autocast would round frozen weights to bf16 at every use, so they may as well be stored in it
        return torch.bfloat16 if is_frozen and hardware.mixed_dtype == torch.bfloat16 else torch.float32
    dtype = (model_config.dtype or torch.float32) if wanted == "auto" else wanted
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype):
        raise InputError(f'`dtype` must be "auto" or the name of one, such as "bfloat16", not {wanted!r}.')
    if usable_dtype(dtype, hardware) != dtype:
        logger.warning("This CPU has no %s instructions, so the model is loaded in float32.", dtype)
    return usable_dtype(dtype, hardware)
