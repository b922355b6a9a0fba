"""Finding one's way in a transformers model, with or without peft around it."""

import inspect
import sys
import threading
from contextlib import suppress
from typing import Any

from torch import Tensor, nn


def is_peft(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def bare(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def frozen_base(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under peft, by every name. An adapter that is frozen now may be trained later, so it is no part of that."""
    adapters = {name for module in model.modules() for name in vars(module).get("peft_config") or ()}
    return {
        name: each
        for name, each in (model.named_parameters(remove_duplicate=False) if adapters else ())
        if not each.requires_grad and adapters.isdisjoint(name.split(".")[-2:]) and ".modules_to_save." not in name
    }


def decoder_of(model: Any) -> nn.Module:
    """The module that gives the last hidden state."""
    own = bare(model)
    decoder: nn.Module = own.get_decoder()
    if isinstance(decoder, nn.Linear):  # Some models give their head that name.
        return own.base_model  # type: ignore[no-any-return]
    # Llama 4 gives its language model, head and all.
    has_head = own.get_output_embeddings() in decoder.children()
    return getattr(decoder, "model", decoder) if has_head else decoder


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(bare(model).forward).parameters


def cache_name(model: Any) -> str:
    return next((name for name in ("cache", "cache_params") if takes(model, name)), "past_key_values")


class _Reached(BaseException):  # so that no `except Exception` on the way takes it
    pass


def last_hidden_state(model: Any, inputs: dict[str, Any]) -> Tensor:
    """The model's own forward runs, with its adapters and its handling of inputs, and is left as its decoder ends."""
    found: list[Tensor] = []
    thread = threading.get_ident()

    def leave(_: nn.Module, __: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            found.append(output[0])
            raise _Reached

    with decoder_of(model).register_forward_hook(leave), suppress(_Reached):
        model(**{"use_cache": False, "output_hidden_states": False} | inputs)
        raise NotImplementedError(f"{type(bare(model)).__name__} does not call its decoder. Use the whole forward.")
    return found.pop()
