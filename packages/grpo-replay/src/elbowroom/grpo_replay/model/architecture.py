"""Properties of a model, read from its class and its config."""

import inspect
from typing import Any

import peft

from .private_api import has_native_adapter

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a PeftModel, with its adapter layers. Any other is returned as it is."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def adapter_names(model: Any) -> list[str]:
    """Return the names of a PeftModel's adapters, or of those from transformers' own `add_adapter`."""
    is_adapted = isinstance(model, peft.PeftModel) or has_native_adapter(model)
    return list(model.peft_config) if is_adapted else []


def active_adapter(model: Any) -> str | None:
    """Return the name of the active adapter, or None."""
    if not adapter_names(model):
        return None
    name: str = model.active_adapter if isinstance(model, peft.PeftModel) else model.active_adapters()[0]
    return name


def adapter_config(model: Any) -> Any:
    """Return the active adapter's peft config, or None."""
    name = active_adapter(model)
    return None if name is None else model.peft_config[name]


def layer_settings(model: Any, name: str) -> list[Any]:
    """Return the values that the language model's layers have for a config setting, apart from None."""
    config = model.config.get_text_config()
    layers = config.per_layer_config if name in (getattr(config, "per_layer_attributes", None) or ()) else [config]
    return [value for layer in layers if (value := getattr(layer, name, None)) is not None]


def is_quantized(model: Any) -> bool:
    return bool(getattr(model, "is_quantized", False))


def context_length(model: Any) -> int | None:
    """Return the most tokens that a sequence may have, with any RoPE scaling, or None if there is no limit."""
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)
    if not isinstance(length, int) or length <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)
    return max(length, int(scaled))


def rotary_switch_length(model: Any) -> int | None:
    """Return the length past which LongRoPE or dynamic scaling changes every position's embedding, or None."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("longrope", "dynamic"):
        return None
    return int(rope.get("original_max_position_embeddings") or config.max_position_embeddings)


def attention_window(model: Any, sliding: bool = True) -> int | None:
    """Return the longest sequence in which every token sees all before it, or None if there is no limit.

    Without `sliding`, plain sliding windows do not count, and only chunks and sparse attention do.
    """
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None)
    if layer_types and set(layer_types) == {"full_attention"}:
        return None
    names = ["attention_chunk_size", "window_size", "index_topk", *(["sliding_window"] if sliding else [])]
    sizes = (size for name in names for size in layer_settings(model, name))
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def has_only_attention_layers(model: Any) -> bool:
    """Tell whether a model has no state-space, recurrent or convolutional layers, which carry state along."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return set(layer_types) <= _ATTENTION_LAYERS


def takes_left_padding(model: Any) -> bool:
    """Tell whether a model's inputs may be padded on the left.

    A recurrent layer would carry padding into its state, and a model with no position ids may count it.
    """
    forward = inspect.signature(unwrapped(model).forward)
    return has_only_attention_layers(model) and "position_ids" in forward.parameters


def stacked_experts(model: Any) -> list[Any]:
    """Return the modules that follow transformers' interface for experts, which stacks their weights."""
    return [module for module in model.modules() if "is_transposed" in vars(module) and hasattr(module, "down_proj")]
