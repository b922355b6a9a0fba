"""The run's model on the meta device, with its adapter, and with the same weights frozen."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..config.settings import LoadingSettings
from ..model.architecture import adapter_config, unwrapped
from ..model.hardware import Hardware
from ..model.loading.adapters import add_adapter, may_train_towers
from ..model.loading.model_class import meta_model
from ..model.loading.spec import ModelSpec, usable_dtype
from ..model.towers import tower_weights


def build_meta_model(
    source: ModelSpec | nn.Module, settings: LoadingSettings, hardware: Hardware, peft_config: Any
) -> Any:
    """Build the model that the run would train, with no weights. `source` is a spec or a loaded model."""
    if isinstance(source, ModelSpec):
        model, peft_config = source.meta_model(), source.adapter_config or peft_config
    else:
        loaded, peft_config = unwrapped(source), adapter_config(source) or peft_config
        # A user's subclass may take other arguments than a config.
        known = (parent for parent in type(loaded).__mro__ if parent.__module__.startswith("transformers"))
        model_class = type(loaded) if (found := next(known)) is PreTrainedModel else found
        model = meta_model(model_class, loaded.config, usable_dtype(loaded.dtype, hardware), settings.trust_remote_code)
    covers_towers = may_train_towers(settings, peft_config, model)
    if peft_config is not None:
        peft_config = copy.deepcopy(peft_config)
        # Other initializations would read the base weights.
        vars(peft_config).update(inference_mode=False, init_lora_weights=True)
        with torch.device("meta"):
            model = add_adapter(model, peft_config, covers_towers)
    if isinstance(source, nn.Module) and (peft_config is None or adapter_config(source) is not None):
        trains = {name: weight.requires_grad for name, weight in unwrapped(source).named_parameters()}
        for name, weight in unwrapped(model).named_parameters():
            weight.requires_grad_(trains.get(name, weight.requires_grad))
    # Towers that no image reaches get no gradient and no optimiser state, even with an adapter on them.
    for weight in () if covers_towers and settings.has_images else tower_weights(model):
        weight.requires_grad_(False)
    return model
