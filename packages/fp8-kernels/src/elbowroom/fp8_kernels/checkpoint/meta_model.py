"""Building a checkpoint's model on the meta device, and checking the checkpoint's tensors against it."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from ..private_api import model_from_config
from .files import CONFIG, CheckpointFiles

logger = logging.getLogger(__name__)


def build_meta_model(
    files: CheckpointFiles, model_class: Any = None, trust_remote_code: bool = False, **options: Any
) -> Any:
    """Build the model on the meta device, without its `quantization_config`. The config names the default class."""
    try:
        config, unknown = transformers.AutoConfig.from_pretrained(
            files.folder, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **options
        )
    except StrictDataclassError as error:
        raise ValueError(f"{files.folder / CONFIG} is not valid: {error}") from error
    if unknown := sorted(set(unknown) & set(options)):
        raise TypeError(f"`{unknown[0]}` is neither an option of `load_fp8_model` nor a setting of the model's config.")
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    if model_class is None:
        named = getattr(transformers, (config.architectures or [""])[0], None)
        fits_config = getattr(named, "config_class", None) is type(config)
        model_class = named if fits_config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if hasattr(model_class, "from_config"):
            return model_class.from_config(config, trust_remote_code=trust_remote_code)
        return model_from_config(model_class, config)


def check_shape(name: str, found: Tensor, expected: Tensor) -> None:
    """Raise if a checkpoint tensor does not have the shape that the model expects."""
    if found.shape != expected.shape:
        raise ValueError(f"{name}: the checkpoint gives it {list(found.shape)}, the config {list(expected.shape)}.")


def check_missing(names: Iterable[str], files: CheckpointFiles) -> None:
    """Raise if `names`, the tensors that are missing from the checkpoint, is not empty."""
    if missing := sorted(names):
        others = f", as are {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"{missing[0]}: it is missing from {files.folder}{others}.")


def check_unused(names: Iterable[str], model: Any, files: CheckpointFiles) -> None:
    """Raise for an unused tensor that belongs to a layer of the model, such as a scale. Warn about any others."""
    unused = sorted(names)
    owners = {name.rpartition(".")[0] + "." for name, _ in model.base_model.named_parameters(remove_duplicate=False)}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    for name in unused:
        if name.startswith(tuple(body + owner for owner in owners)):
            raise ValueError(f"{name}: {files.folder} has this tensor, but its layer would not apply it.")
    if unused:
        logger.warning("The model does not use %d tensors of %s, such as %s.", len(unused), files.folder, unused[0])
