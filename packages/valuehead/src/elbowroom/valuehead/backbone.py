"""Inspect and run the backbone: a transformers model, which may be wrapped by peft."""

import inspect
import sys
import threading
from contextlib import suppress
from typing import Any

from torch import Tensor, nn


def is_peft(model: object) -> bool:
    """Return whether `model` is a `PeftModel`, without importing peft."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def unwrap_peft(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`, or `model` itself if it is not one."""
    return model.get_base_model() if is_peft(model) else model


def frozen_base(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the frozen base weights of a model with adapters, under all of their names. Other models have none.

    Frozen adapters are left out, because they may be trained later.
    """
    adapters = {name for module in model.modules() for name in vars(module).get("peft_config") or ()}
    return {
        name: weight
        for name, weight in (model.named_parameters(remove_duplicate=False) if adapters else ())
        if not weight.requires_grad and adapters.isdisjoint(name.split(".")[-2:]) and ".modules_to_save." not in name
    }


def decoder_of(model: Any) -> Any:
    """Return the module of `model` that outputs the last hidden state."""
    model = unwrap_peft(model)
    decoder = model.get_decoder()
    if isinstance(decoder, nn.Linear):  # Some models call their output head "decoder".
        return model.base_model
    # Llama 4 returns its whole language model, including the output head.
    has_head = model.get_output_embeddings() in decoder.children()
    return getattr(decoder, "model", decoder) if has_head else decoder


def cache_argument(model: Any) -> str:
    """Return the name under which the forward of `model` takes and returns its KV cache or recurrent state."""
    arguments = inspect.signature(unwrap_peft(model).forward).parameters
    return next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")


class _StopForward(BaseException):
    """Ends a forward pass early. It is not an `Exception`, so that the model's own handlers do not catch it."""


def last_hidden_state(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Return the last hidden state, of shape (batch, tokens, hidden), without computing logits.

    The model's own forward runs, with its adapters and its input handling, and is stopped when the decoder returns.
    """
    outputs: list[Tensor] = []
    thread = threading.get_ident()

    def stop(_: nn.Module, __: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            outputs.append(output[0])
            raise _StopForward

    with decoder_of(model).register_forward_hook(stop), suppress(_StopForward):
        model(**{"use_cache": False, "output_hidden_states": False} | inputs)
        raise NotImplementedError(f"{type(unwrap_peft(model)).__name__} never calls its decoder. Use the full forward.")
    return outputs.pop()
