"""Choosing how a run reads images, or why it cannot."""

import json
from functools import partial
from typing import Any

from torch import nn

from ...config.settings import LoadingSettings
from ...data.image_reader import PROCESSORS, ImageReader
from ...errors import InputError
from ..architecture import unwrapped
from ..private_api import optional_file
from .spec import ModelSpec, hub_options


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
    return ImageReader(config, tokenizer, given, partial(_load, name, hub, processing_class is None))


def _load(name: str, hub: dict[str, Any], with_template: bool) -> tuple[Any, Any]:
    """Return a checkpoint's image processor, and the chat template in the file that only processors read."""
    # The class at the top of transformers asks for torchvision in some versions, and this one does not.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        is_older = with_template and not optional_file(name, "chat_template.jinja", hub)
        path = optional_file(name, "chat_template.json", hub) if is_older else None
        return AutoImageProcessor.from_pretrained(name, **hub), path and json.loads(path.read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"No image processor loads from {name!r}, so pass a processor as `processing_class`: {error}"
        ) from error
