"""Create peft adapters on a backbone, and switch between them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .multimodal import fit_adapter

KBIT_OPTIONS = ("use_gradient_checkpointing", "gradient_checkpointing_kwargs")


def import_peft(reason: str) -> Any:
    """Import peft, or raise an ImportError that starts with `reason` and says how to install it."""
    try:
        import peft
    except ImportError:
        raise ImportError(f"{reason}, which needs peft: `pip install 'peft>=0.20'`.") from None
    return peft


def check_config(config: Any) -> None:
    """Raise ValueError unless `config` is a peft config that works with a value head."""
    if not isinstance(config, import_peft("You passed a `peft_config`").PeftConfig):
        raise ValueError(f"`peft_config` must be a `peft.PeftConfig`, not a {type(config).__name__}.")
    if config.is_prompt_learning:
        raise ValueError("Prompt learning adds virtual tokens, which a value head does not support. Use LoRA.")


def add_adapter(model: Any, config: Any, kbit_options: dict[str, Any]) -> Any:
    """Wrap `model` in a `PeftModel` with a new adapter. A bitsandbytes model is prepared for training first."""
    peft, is_training = import_peft("You passed a `peft_config`"), model.training
    if getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False):
        model = peft.prepare_model_for_kbit_training(model, **kbit_options)
    config, _ = fit_adapter(model, config)
    if str(getattr(config, "init_lora_weights", "")).startswith("pissa_niter"):
        # On loading, peft repeats the SVD to subtract the initial adapter from the base. The fast SVD is random.
        warnings.warn("PiSSA's fast SVD cannot be repeated on loading, so the exact one is used.", stacklevel=3)
        config.init_lora_weights = "pissa"
    return peft.get_peft_model(model, config).train(is_training)


@contextmanager
def using_adapter(model: Any, name: str) -> Iterator[None]:
    """Run a peft model in eval mode with the adapter `name`, and then restore its adapters and modes."""
    tuner_adapters, model_adapter = model.base_model.active_adapter, model.active_adapter
    with preserving_training_state(model):
        try:
            model.set_adapter(name)
            model.eval()
            yield
        finally:
            model.set_adapter(model_adapter)
            model.base_model.set_adapter(tuner_adapters)  # Only the tuner can have several active adapters.


@contextmanager
def preserving_training_state(model: nn.Module) -> Iterator[None]:
    """Restore every `training` and `requires_grad` flag on exit. peft changes them when it switches adapters."""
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
