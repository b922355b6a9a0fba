"""From a name, a folder or an object to a model that is ready to train, and its tokenizer."""

import copy
import logging
import os
from typing import Any, Protocol

import peft
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from ..config import GRPOConfig
from ..types import InputError
from .architecture import is_quantized
from .hardware import Hardware
from .origin import ModelSource, Origin, hub_options, narrowing_of, stored_quantization, usable_dtype

logger = logging.getLogger(__name__)


class WeightHolder(Protocol):
    """Other ways to hold a model's frozen weights."""

    will_stream: bool

    def load(self, origin: Origin) -> Any: ...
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
    source: Origin | nn.Module, config: GRPOConfig, hardware: Hardware, peft_config: Any, holder: WeightHolder
) -> Any:
    model: Any = _load(source, config, holder) if isinstance(source, Origin) else source
    if hardware.device.type == "cpu":
        _place(model, hardware)
    holder.quantize(model)  # before it goes to a GPU, where it may not fit wide
    if hardware.device.type != "cpu" and not holder.will_stream:  # streaming takes it there
        _place(model, hardware)
    if peft_config is not None:
        model = peft.get_peft_model(model, copy.deepcopy(peft_config))
    if is_quantized(model):
        _prepare_quantized(model)
    _prepare_trainable_weights(model)
    holder.stream(model)
    return model


def _load(origin: Origin, config: GRPOConfig, holder: WeightHolder) -> Any:
    if (model := holder.load(origin)) is None:
        options = origin.options | ({"device_map": None} if holder.will_stream else {})
        model = AutoModelForCausalLM.from_pretrained(origin.name, **options)
    elif not (holder.will_stream or is_quantized(model)):
        model.requires_grad_()  # as `from_pretrained` leaves it
    if origin.adapter_name is None:
        return model
    return peft.PeftModel.from_pretrained(model, origin.adapter_name, is_trainable=True, **hub_options(config))


def _place(model: Any, hardware: Hardware) -> None:
    if model.device.type == "cpu" and narrowing_of(stored_quantization(model.config)) == "fp8":
        model.to(hardware.device)
    if is_quantized(model) or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        if model.device.type != hardware.device.type:
            raise InputError(
                f"The model is on {model.device} and cannot be moved, but the run is on {hardware.device}. "
                "Change its `device_map`, or `use_cpu`."
            )
        return
    model.to(hardware.device)
    if usable_dtype(model.dtype, hardware) != model.dtype:
        logger.warning("This CPU has no %s instructions, so the model is cast to float32.", model.dtype)
        model.float()


def _prepare_quantized(model: Any) -> None:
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
