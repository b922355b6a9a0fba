"""Resolving a model's name to where it is stored and how to load it, from its configs alone."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import peft
import torch
from torch import nn
from transformers import AutoConfig, BitsAndBytesConfig
from transformers.utils.hub import has_file
from transformers.utils.peft_utils import find_adapter_config_file
from transformers.utils.quantization_config import Mxfp4Config

from ...config.settings import LoadingSettings
from ...errors import InputError
from ..hardware import Hardware, is_native
from ..towers import tower_names
from .model_class import meta_model, model_class_for
from .quantization import Quantization, modelopt_quantization, quantization_dict, quantized_format, stored_quantization

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | nn.Module

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_NOT_FOR_CONFIGS = ("device_map", "dtype", "quantization_config", "use_kernels")


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load a named model, or to plan for it without loading it.

    Attributes:
        name: The base model's name or folder.
        options: The keywords for its `from_pretrained`. They always have a `dtype`.
        adapter_name: The adapter's name or folder, if that is what the user named.
        stored_quantization: The checkpoint's quantization. It is empty if there is none.
        assumes_safetensors: Whether a plan takes the weights to be in safetensors files, without looking for them.
    """

    name: str
    options: dict[str, Any]
    config: Any
    adapter_name: str | None
    adapter_config: Any
    model_class: Any
    stored_quantization: Quantization
    assumes_safetensors: bool = False

    @property
    def quantization(self) -> Quantization:
        """The checkpoint's quantization, or else the one that the user asked for."""
        asked = quantization_dict(self.options.get("quantization_config"))
        return asked if asked.get("dequantize") else self.stored_quantization or asked

    @property
    def quantized_format(self) -> str | None:
        return quantized_format(self.quantization)

    @property
    def hub_options(self) -> dict[str, Any]:
        return _for_hub(self.options)

    @cached_property
    def towers(self) -> list[str]:
        """The modules that text does not reach."""
        return [] if self.config.get_text_config() is self.config else tower_names(self.meta_model())

    def meta_model(self) -> Any:
        return meta_model(self.model_class, self.config, self.options["dtype"], bool(self.options["trust_remote_code"]))

    def can_read_in_place(self) -> bool:
        """Tell whether the weights are stored in safetensors files in the form that the model uses."""
        is_other_file = self.options.get("use_safetensors") is False or self.options.keys() & {"variant", "gguf_file"}
        if self.quantization or is_other_file:
            return False
        if self.assumes_safetensors:
            return True
        hub = self.hub_options
        folder = f"{subfolder}/" if (subfolder := hub.pop("subfolder", "")) else ""
        return any(has_file(self.name, f"{folder}model.safetensors{end}", **hub) for end in ("", ".index.json"))


def resolve_model(
    source: ModelSource, settings: LoadingSettings, hardware: Hardware, peft_config: Any, quantization_config: Any
) -> ModelSpec | nn.Module:
    """Read the configs of a named model or adapter into a `ModelSpec`. A loaded model is returned as it is."""
    if peft_config is not None and not isinstance(peft_config, peft.PeftConfig):
        raise TypeError(f"`peft_config` must be a peft config, not {type(peft_config).__name__}.")
    if isinstance(source, nn.Module):
        if settings.model_init_kwargs or quantization_config is not None:
            logger.warning("The model is loaded already: `model_init_kwargs` and quantization do not apply.")
        return source
    name, options = os.fspath(source), _loading_options(settings, hardware, quantization_config)
    adapter_name = adapter_config = None
    if find_adapter_config_file(name, **hub_options(settings)) is not None:
        adapter_name, adapter_config = name, peft.PeftConfig.from_pretrained(name, **hub_options(settings))
        if not (name := adapter_config.base_model_name_or_path or ""):
            raise InputError(f"The adapter in {source!r} names no base model. Load it yourself, and pass the object.")
        # The base is elsewhere, so the adapter's revision and subfolder do not apply.
        options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
        options |= {"revision": adapter_config.revision} if adapter_config.revision else {}
    config_options = {key: value for key, value in options.items() if key not in _NOT_FOR_CONFIGS}
    model_config = options.get("config") or AutoConfig.from_pretrained(name, **config_options)
    is_frozen = peft_config is not None or adapter_config is not None
    options["dtype"] = _storage_dtype(options.get("dtype"), model_config, hardware, is_frozen)
    stored = stored_quantization(model_config) or modelopt_quantization(name, _for_hub(options))
    _resolve_quantization(name, stored, options, settings, is_frozen)
    model_class = model_class_for(model_config, bool(options["trust_remote_code"]))
    spec = ModelSpec(name, options, model_config, adapter_name, adapter_config, model_class, stored)
    if settings.memory_budget is not None and not stored and spec.quantization.get("quant_method") == "bitsandbytes":
        _leave_towers_unquantized(spec)
    return spec


def hub_options(settings: LoadingSettings) -> dict[str, Any]:
    """Return the `model_init_kwargs` that say where files are, such as `revision` and `token`."""
    return _for_hub(settings.model_init_kwargs or {})


def usable_dtype(dtype: torch.dtype, hardware: Hardware) -> torch.dtype:
    """Return `dtype`, or float32 on a CPU that has no instructions for it."""
    return dtype if hardware.device.type != "cpu" or is_native(dtype, hardware.device) else torch.float32


def _for_hub(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def _loading_options(settings: LoadingSettings, hardware: Hardware, quantization_config: Any) -> dict[str, Any]:
    """Return the keywords for `from_pretrained`: the user's, with our defaults."""
    options = {"trust_remote_code": settings.trust_remote_code, **(settings.model_init_kwargs or {})}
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


def _resolve_quantization(
    name: str, stored: Quantization, options: dict[str, Any], settings: LoadingSettings, is_frozen: bool
) -> None:
    """Check the requested quantization against the stored one. Keep it in `options` only for transformers to apply."""
    asked = quantization_dict(options.get("quantization_config"))
    if stored and asked and asked["quant_method"] != stored["quant_method"]:
        raise InputError(
            f"{name} is quantized already, by {stored['quant_method']}, so it cannot be quantized by "
            f"{asked['quant_method']}. Leave `quantization_config` out."
        )
    if stored.get("quant_method") != "mxfp4":
        return
    # transformers' MXFP4 kernels have no backward. The same values train in FP8, or at twice the size in bf16.
    saves_memory = settings.fp8 or settings.memory_budget is not None or settings.weight_budget is not None
    can_be_fp8 = is_frozen and not settings.fsdp and find_spec("elbowroom.fp8_kernels") is not None
    if can_be_fp8 and (saves_memory or not asked.get("dequantize")):
        options.pop("quantization_config", None)
    else:
        options["quantization_config"] = Mxfp4Config(dequantize=True)


def _leave_towers_unquantized(spec: ModelSpec) -> None:
    """Exclude the towers from bitsandbytes, as its weights cannot leave the device and unquantized ones can."""
    if spec.towers:
        asked = BitsAndBytesConfig.from_dict(spec.quantization)
        asked.llm_int8_skip_modules = [*(asked.llm_int8_skip_modules or ["lm_head"]), *spec.towers]
        spec.options["quantization_config"] = asked


def _storage_dtype(wanted: Any, model_config: Any, hardware: Hardware, is_frozen: bool) -> torch.dtype:
    """Choose the dtype to load the weights in. `wanted` is the user's `dtype`, if any."""
    if wanted is None:  # Autocast would round frozen weights to bf16 at every use, so store them in it.
        return torch.bfloat16 if is_frozen and hardware.mixed_dtype == torch.bfloat16 else torch.float32
    dtype = (model_config.dtype or torch.float32) if wanted == "auto" else wanted
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype):
        raise InputError(f'`dtype` must be "auto" or the name of one, such as "bfloat16", not {wanted!r}.')
    if usable_dtype(dtype, hardware) != dtype:
        logger.warning("This CPU has no %s instructions, so the model is loaded in float32.", dtype)
    return usable_dtype(dtype, hardware)
