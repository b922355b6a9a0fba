"""Loading and streaming the models among a trainer's arguments, before the trainer puts them on the device."""

import os
from typing import Any

from torch import nn

from ..private_api import attention_implementation, narrow_trl_head
from .tuner import Tuner

_PLACEMENT = "device_map", "max_memory", "offload_folder"
_ELEMENTWISE = "adamw_torch", "adamw_torch_fused", "sgd", "rmsprop"
_HEAD_COLUMNS = 2048


def has_elementwise_optimizer(arguments: dict[str, Any], tuner: Tuner) -> bool:
    """Tell whether the trainer's optimizer will be one that can update streamed weights."""
    if (optimizer := (arguments.get("optimizers") or [None])[0]) is not None:
        return tuner.weights.can_offload(optimizer)
    name = getattr(arguments.get("args"), "optim", _ELEMENTWISE[0])
    return arguments.get("optimizer_cls_and_kwargs") is None and getattr(name, "value", name) in _ELEMENTWISE


def stream_models(arguments: dict[str, Any], tuner: Tuner, has_reference: bool) -> bool:
    """Replace `model` and `ref_model` in a trainer's arguments with streamed ones. Return whether one was loaded."""
    args, model, weights = arguments.get("args"), arguments["model"], tuner.weights
    is_frozen, options = arguments.get("peft_config") is not None, _loading_options(args)
    is_quantized = arguments.get("quantization_config") is not None or "quantization_config" in options
    is_named = not isinstance(model, nn.Module)
    if is_named:
        from transformers import set_seed

        set_seed(getattr(args, "seed", 42))  # As in TRL, this decides any weights that the checkpoint lacks.
        loaded = None if is_quantized else _load(tuner, model, not is_frozen, tuner.room_for(), options)
        if loaded is None:  # The trainer loads it in its own way, and it is streamed afterwards.
            return False
        model = arguments["model"] = loaded
    elif not weights.fits_easily(model.requires_grad_(False) if is_frozen else model, free := tuner.room_for(model)):
        weights.stream(model, free)

    # A reference gets a quarter of the room, so it is resident only if a model that trains would be.
    reference = arguments.get("ref_model")
    is_needed = not (is_frozen or hasattr(model, "peft_config") or getattr(args, "precompute_ref_log_probs", False))
    if isinstance(reference, nn.Module) and reference is not model:
        if not weights.fits_easily(reference.requires_grad_(False), tuner.room_for(reference) // 4):
            weights.stream(reference, 0)
    elif has_reference and reference is None and is_needed and not is_quantized:
        same = {"dtype": model.dtype, "attn_implementation": attention_implementation(model)}
        arguments["ref_model"] = _load(tuner, model.name_or_path, False, tuner.room_for() // 4, options | same)
    return is_named


def narrow_heads(*models: Any) -> None:
    """Cut TRL's loss into smaller tiles. On a CPU it holds six at once, which at its own width is 0.8 MiB a token."""
    for model in (model for model in models if model is not None):
        narrow_trl_head(model.get_base_model() if hasattr(model, "get_base_model") else model, _HEAD_COLUMNS)


def _loading_options(args: Any) -> dict[str, Any]:
    """Return the keywords that TRL would load with. Its default dtype is float32."""
    given = getattr(args, "model_init_kwargs", None) or {}
    options = {"dtype": "float32", **{name: value for name, value in given.items() if name not in _PLACEMENT}}
    if getattr(args, "trust_remote_code", False):
        options.setdefault("trust_remote_code", True)
    return options | {"dtype": options["dtype"] or "auto"}


def _load(tuner: Tuner, name: str | os.PathLike[str], trainable: bool, free: int, options: dict[str, Any]) -> Any:
    """Load a model to stream from its files, or return None if it is quantized or not in safetensors files."""
    from transformers import AutoConfig

    hub = {
        key: options[key]
        for key in ("revision", "token", "cache_dir", "subfolder", "trust_remote_code")
        if key in options
    }
    if getattr(AutoConfig.from_pretrained(name, **hub), "quantization_config", None):
        return None
    try:
        return tuner.weights.load(name, trainable, free, **options)
    except FileNotFoundError:
        return None
