"""peft: putting an adapter on a backbone, and a reward adapter beside it."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .backbone import bare
from .checkpoint.files import Files

KBIT_OPTIONS = ("use_gradient_checkpointing", "gradient_checkpointing_kwargs")


def import_peft(reason: str) -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError(f"{reason}, which needs peft: `pip install 'peft>=0.20'`.") from None
    return peft


def check_config(config: Any) -> None:
    if not isinstance(config, import_peft("There is a `peft_config`").PeftConfig):
        raise ValueError(f"`peft_config` must be a `peft.PeftConfig`, not a {type(config).__name__}.")
    if config.is_prompt_learning:
        raise ValueError("Prompt learning adds positions that are no tokens, so it cannot have a value head. Use LoRA.")


def adapt(model: Any, config: Any, kbit_options: dict[str, Any]) -> Any:
    peft, is_training = import_peft("There is a `peft_config`"), model.training
    if getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False):
        model = peft.prepare_model_for_kbit_training(model, **kbit_options)
    return peft.get_peft_model(model, config).train(is_training)


def load_reward_adapter(model: Any, name: str | os.PathLike[str], adapter_name: str, token: Any) -> nn.Linear:
    """Gives the frozen `score` layer that was stored with it."""
    files = Files(name, {"token": token})
    weights = files.weights("adapter_model.safetensors", "adapter_model.bin")
    keys = {key.rpartition(".")[2]: key for key in (weights.places if weights else ()) if _is_score(key)}
    if weights is None or "weight" not in keys:
        raise ValueError(f"{files.name} is not a reward adapter: it has no adapter_model file with a `score.weight`.")
    tensors = {own: weights.tensor(key) for own, key in keys.items()}
    score = nn.Linear(tensors["weight"].shape[1], len(tensors["weight"]), "bias" in tensors, dtype=bare(model).dtype)
    score.load_state_dict(tensors)
    with _as_it_was(model), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*unexpected adapter keys: \[('[\w.]*score\.\w+'(, )?)+\]")
        model.load_adapter(files.name, adapter_name, is_trainable=False, **files.options)
    return score.requires_grad_(False)


@contextmanager
def using_adapter(model: Any, name: str) -> Iterator[None]:
    """In eval mode."""
    active, outer = model.base_model.active_adapter, model.active_adapter
    with _as_it_was(model):
        try:
            model.set_adapter(name)
            model.eval()
            yield
        finally:
            model.set_adapter(outer)
            model.base_model.set_adapter(active)  # which may be several


@contextmanager
def _as_it_was(model: nn.Module) -> Iterator[None]:
    """peft changes modes, and what is trainable, as it changes adapters."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for module, is_training in modes:
            module.training = is_training
        for parameter, requires_grad in flags:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)


def _is_score(key: str) -> bool:
    return "score" in key.split(".") and "original_module" not in key and "lora_" not in key
