"""Choosing the class to load a checkpoint with."""

import copy
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ...errors import InputError
from ..private_api import model_from_config

_LANGUAGE_MODELS = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
)


def model_class_for(model_config: Any, trust_remote_code: bool) -> Any:
    """Return the class that the checkpoint names, so that adapters and saves fit the published model.

    If that is no language model, return the language model of the same family. A repository's own code gets an Auto
    class.
    """
    remote = getattr(model_config, "auto_map", None) or {}
    known: list[Any] = [mapping[type(model_config)] for mapping in _LANGUAGE_MODELS if type(model_config) in mapping]
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText):
        if auto_class.__name__ in remote and (trust_remote_code or not known):
            return auto_class
    if not known:
        name = (model_config.architectures or [model_config.model_type])[0]
        raise InputError(f"{name} is not a causal language model, with or without vision. Only those train.")
    chosen = next((option for option in known if option.__name__ in (model_config.architectures or ())), known[0])
    # EXAONE 3 runs as Llama. Loaded by that class, it would get Llama's config, and its saves would not load.
    keeps_config = chosen.config_class in (type(model_config), type(model_config.get_text_config()))
    if keeps_config or type(model_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return chosen
    return AutoModelForCausalLM


def meta_model(model_class: Any, model_config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    """Build a model on the meta device, with no weights, from a copy of the config."""
    model_config = copy.deepcopy(model_config)
    with torch.device("meta"):
        if not issubclass(model_class, transformers.PreTrainedModel):
            return model_class.from_config(model_config, dtype=dtype, trust_remote_code=trust_remote_code)
        if model_class.config_class is type(model_config.get_text_config()):
            model_config = model_config.get_text_config()
        return model_from_config(model_class, model_config, dtype)
