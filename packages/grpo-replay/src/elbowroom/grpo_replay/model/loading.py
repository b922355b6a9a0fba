"""From a name, a folder or an object to a model that is ready to train, and its tokenizer."""

import copy
import logging
import os
from typing import Any, Protocol

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.peft_utils import find_adapter_config_file

from ..config import GRPOConfig
from ..types import InputError
from .architecture import is_quantized, unwrapped
from .hardware import Hardware, is_native

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | nn.Module
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


class Shrinker(Protocol):
    """Other ways to hold a model's frozen weights."""

    will_stream: bool

    def load(self, name: str, options: dict[str, Any]) -> Any: ...
    def quantize(self, model: Any) -> None: ...
    def stream(self, model: Any) -> None: ...


def load_tokenizer(model: ModelSource, processing_class: Any, config: GRPOConfig) -> PreTrainedTokenizerBase:
    if processing_class is None:
        name = getattr(model, "name_or_path", "") if isinstance(model, nn.Module) else os.fspath(model)
        if not name:
            raise InputError("This model does not say where it came from: pass `processing_class` too.")
        try:
            processing_class = AutoTokenizer.from_pretrained(
                name, trust_remote_code=config.trust_remote_code, **hub_options(config)
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Could not load a tokenizer from {name!r}: {error}") from error
    tokenizer = getattr(processing_class, "tokenizer", processing_class)  # a processor holds one
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"`processing_class` must be a tokenizer, not {type(processing_class).__name__}.")
    return tokenizer


def prepare_model(
    source: ModelSource,
    config: GRPOConfig,
    hardware: Hardware,
    peft_config: Any,
    quantization_config: Any,
    shrinker: Shrinker,
) -> Any:
    if peft_config is not None and not isinstance(peft_config, peft.PeftConfig):
        raise TypeError(f"`peft_config` must be a peft config, not {type(peft_config).__name__}.")
    if isinstance(source, nn.Module):
        if config.model_init_kwargs or quantization_config is not None:
            logger.warning("The model is loaded already: `model_init_kwargs` and quantization do not apply.")
        model: Any = source
    else:
        model = _load(os.fspath(source), config, hardware, peft_config is not None, quantization_config, shrinker)
    _check_is_causal_lm(model)
    if config.fp8 and quantization_config is not None:
        raise InputError("`fp8` and a `quantization_config` are two ways to hold the frozen weights. Choose one.")
    if not shrinker.will_stream or hardware.device.type == "cpu":  # streaming takes it to a GPU
        _place(model, hardware)
    shrinker.quantize(model)

    if peft_config is not None:
        if isinstance(model, peft.PeftModel):
            raise InputError("The model has an adapter already. Train that, with no `peft_config` or LoRA options.")
        model = peft.get_peft_model(model, copy.deepcopy(peft_config))
    if isinstance(model, peft.PeftModel) and model.active_peft_config.is_prompt_learning:
        raise InputError("Prompt-learning adapters are not supported. Use LoRA, or another weight adapter.")
    if shrinker.will_stream and not isinstance(model, peft.PeftModel):
        raise InputError("`weight_budget` streams frozen weights, so it needs an adapter. Give a `peft_config`.")
    if is_quantized(model):
        _prepare_quantized(model)
    _prepare_trainable_weights(model)
    shrinker.stream(model)
    return model


def hub_options(config: GRPOConfig, for_base: bool = False) -> dict[str, Any]:
    """An adapter's base is elsewhere, so it has not the adapter's revision or subfolder."""
    names = set(_HUB_OPTIONS) - ({"revision", "subfolder"} if for_base else set())
    return {key: value for key, value in (config.model_init_kwargs or {}).items() if key in names}


def storage_dtype(config: GRPOConfig, hardware: Hardware, is_frozen: bool) -> Any:
    """Autocast would round frozen weights to bf16 at every use, so they may as well be stored in it."""
    options, narrow = config.model_init_kwargs or {}, is_frozen and hardware.mixed_dtype == torch.bfloat16
    dtype = options.get("dtype") or options.get("torch_dtype") or (torch.bfloat16 if narrow else torch.float32)
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype


def _load(
    name: str, config: GRPOConfig, hardware: Hardware, frozen: bool, quantization_config: Any, shrinker: Shrinker
) -> Any:
    options = {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
    if quantization_config is not None:
        if "quantization_config" in options:
            raise InputError("`quantization_config` is given twice: to the trainer, and in `model_init_kwargs`.")
        options["quantization_config"] = quantization_config
    if hardware.device.type == "cuda" or "quantization_config" in options:
        options.setdefault("device_map", {"": hardware.device})

    is_adapter = find_adapter_config_file(name, **hub_options(config)) is not None
    options.pop("torch_dtype", None)
    options["dtype"] = storage_dtype(config, hardware, frozen or is_adapter)

    def load_base(name: str, options: dict[str, Any]) -> Any:
        if (model := shrinker.load(name, options)) is None:
            return AutoModelForCausalLM.from_pretrained(name, **options)
        return model if frozen or is_adapter or config.fp8 or shrinker.will_stream else model.requires_grad_()

    if not is_adapter:
        return load_base(name, options)
    base_name = peft.PeftConfig.from_pretrained(name, **hub_options(config)).base_model_name_or_path
    if not base_name:
        raise InputError(f"The adapter in {name!r} names no base model. Load it yourself, and pass the object.")
    base_options = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    base = load_base(base_name, base_options)
    return peft.PeftModel.from_pretrained(base, name, is_trainable=True, **hub_options(config))


def _check_is_causal_lm(model: nn.Module) -> None:
    base = unwrapped(model)
    if not isinstance(base, PreTrainedModel) or base.get_output_embeddings() is None:
        raise InputError(f"{type(base).__name__} is not a transformers model with a language-model head.")
    if getattr(base.config, "is_encoder_decoder", False):
        raise InputError(f"{type(base).__name__} is an encoder-decoder. Only causal language models train.")


def _place(model: Any, hardware: Hardware) -> None:
    if is_quantized(model) or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        if model.device.type != hardware.device.type:
            raise InputError(
                f"The model is on {model.device} and cannot be moved, but the run is on {hardware.device}. "
                "Change its `device_map`, or `use_cpu`."
            )
        return
    model.to(hardware.device)
    if hardware.device.type == "cpu" and not is_native(model.dtype, hardware.device):
        logger.warning("This CPU has no %s instructions, so the model is cast to float32.", model.dtype)
        model.float()


def _prepare_quantized(model: Any) -> None:
    if unwrapped(model) is model:
        raise InputError("Quantized weights cannot be trained. Pass a `peft_config` to train an adapter.")
    # In eval mode on some CPUs, bitsandbytes repacks 4-bit weights in place into a form that has no backward.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise InputError("bitsandbytes has repacked this model for inference. Load it again to train.")
            module.support_avx512bf16_for_cpu = False


def _prepare_trainable_weights(model: nn.Module) -> None:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not trainable:
        raise InputError("The model has no trainable weights. Load an adapter with `is_trainable=True`.")
    dtypes = {weight.dtype for weight in trainable}
    if torch.float16 in dtypes:
        raise InputError(
            "float16 weights cannot be trained: Adam's moments underflow. "
            "Load the model in float32 and set `fp16=True`, or train an adapter."
        )
    if torch.bfloat16 in dtypes:
        logger.warning(
            "Trainable weights are in bfloat16, where an update under 0.2% of a weight is rounded away. "
            "For small learning rates, load them in float32 and set `bf16=True`."
        )
