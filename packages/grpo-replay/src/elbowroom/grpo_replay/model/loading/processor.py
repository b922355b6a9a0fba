"""Choosing how a run reads images, or why it cannot."""

import json
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from ...config.settings import LoadingSettings
from ...data.image_reader import PROCESSORS, ImageReader
from ...errors import InputError
from ..architecture import unwrapped
from ..private_api import optional_file
from .spec import ModelSpec, hub_options

_PILLOW_CLASSES = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}


def image_reader_for(
    source: ModelSpec | nn.Module, tokenizer: Any, processing_class: Any, settings: LoadingSettings
) -> ImageReader | str:
    """Return the reader of a model's images, or else the reason why it has none."""
    if isinstance(source, ModelSpec):
        config, name, hub = source.config, source.name, source.hub_options
    else:
        config, name, hub = unwrapped(source).config, unwrapped(source).name_or_path, hub_options(settings)
    if getattr(config, "vision_config", None) is None:
        return f"this {config.model_type} model reads only text"
    if config.model_type not in PROCESSORS:
        return f"images are not supported for {config.model_type} models. They are for {', '.join(PROCESSORS)}"
    given = processing_class if hasattr(processing_class, "image_processor") else None
    return ImageReader(config, tokenizer, given, partial(_load, config.model_type, name, hub, processing_class is None))


def _load(model_type: str, name: str, hub: dict[str, Any], with_template: bool) -> tuple[Any, Any]:
    """Return a checkpoint's image processor, and the chat template in the file that only processors read."""
    # In transformers 5.17, the names at its top level ask for torchvision where the classes themselves do not.
    loader = import_module("transformers.models.auto.image_processing_auto").AutoImageProcessor
    if model_type in _PILLOW_CLASSES and find_spec("torchvision") is None:
        module = import_module(f"transformers.models.{model_type}.image_processing_pil_{model_type}")
        loader = getattr(module, _PILLOW_CLASSES[model_type])
    try:
        is_older = with_template and not optional_file(name, "chat_template.jinja", hub)
        path = optional_file(name, "chat_template.json", hub) if is_older else None
        return loader.from_pretrained(name, **hub), path and json.loads(path.read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"No image processor loads from {name!r}, so pass a processor as `processing_class`: {error}"
        ) from error
