"""The run's model on the meta device, with its adapter, and with the same weights frozen."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..config import GRPOConfig
from ..model.adapters import add_adapter
from ..model.architecture import adapter_config, unwrapped
from ..model.hardware import Hardware
from ..model.model_class import meta_model
from ..model.origin import Origin, usable_dtype
from ..model.towers import tower_weights


def build_skeleton(source: Origin | nn.Module, config: GRPOConfig, hardware: Hardware, peft_config: Any) -> Any:
    if isinstance(source, Origin):
        model, peft_config = source.meta_model(), source.adapter_config or peft_config
    else:
        loaded, peft_config = unwrapped(source), adapter_config(source) or peft_config
        # A user's subclass may take other arguments than a config.
        known = (each for each in type(loaded).__mro__ if each.__module__.startswith("transformers"))
        model_class = type(loaded) if (found := next(known)) is PreTrainedModel else found
        model = meta_model(model_class, loaded.config, usable_dtype(loaded.dtype, hardware), config.trust_remote_code)
    if peft_config is not None:
        peft_config = copy.deepcopy(peft_config)
        vars(peft_config).update(inference_mode=False, init_lora_weights=True)  # others would read the weights
        with torch.device("meta"):
            model = add_adapter(model, peft_config)
    if isinstance(source, nn.Module) and (peft_config is None or adapter_config(source) is not None):
        trains = {name: weight.requires_grad for name, weight in unwrapped(source).named_parameters()}
        for name, weight in unwrapped(model).named_parameters():
            weight.requires_grad_(trains.get(name, weight.requires_grad))
    for weight in tower_weights(model):
        weight.requires_grad_(False)
    return model
