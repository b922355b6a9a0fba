"""Finding a model's output head, whose input backward needs first."""

import logging
import os
from typing import Any

import torch
from torch import nn

from .hooks import OffloadActivations, heads

logger = logging.getLogger(__name__)

_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "pretrained_model")
_HEADS = (
    *("lm_head", "output", "decoder.output", "decoder.lm_head", "embed_out"),
    *("score", "classifier", "head", "final_layer_norm", "ln_f"),
)


def get_act_offloading_ctx_manager(
    model: nn.Module,
    use_pin_memory: bool = True,
    use_streams: bool = True,
    min_offload_size: int | str = 1024,
    max_fwd_stash_size: int = 5,
    warn_if_no_head: bool = True,
    *,
    offload_dir: str | os.PathLike[str] | None = None,
    device_budget: int | str | None = None,
    host_budget: int | str | None = None,
) -> OffloadActivations:
    """An `OffloadActivations` that leaves alone what the model's output head and Liger's modules save."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch module, not {type(model).__name__}.")
    manager = OffloadActivations(
        *(use_pin_memory, use_streams, min_offload_size, max_fwd_stash_size),
        offload_dir=offload_dir,
        device_budget=device_budget,
        host_budget=host_budget,
    )
    head = _output_head(model)
    if head is None and warn_if_no_head:
        logger.warning(
            "%s has no output head that is known by name, so what its head saves may be offloaded too. Run the head "
            "inside `NoOpManager()`, or pass `warn_if_no_head=False`.",
            type(model).__name__,
        )
    ligers = [m for name, m in model.named_modules() if "liger" in (name.rpartition(".")[2] + type(m).__name__).lower()]
    for module in ligers if head is None else [head, *ligers]:
        _remove_hooks(module)
        manager._on_close.append(module.register_forward_pre_hook(_enter_head, prepend=True).remove)
        manager._on_close.append(module.register_forward_hook(_leave_head, always_call=True).remove)
    return manager


def _output_head(model: Any) -> nn.Module | None:
    for name in _WRAPPED:
        if model._modules.get(name) is not None:
            return _output_head(model._modules[name])
    if hasattr(type(model), "get_base_model"):  # peft's
        return _output_head(model.get_base_model())
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, nn.Module):
        return head
    modules = dict(model.named_modules(remove_duplicate=False))
    return next((modules[name] for name in _HEADS if name in modules), None)


# Plain functions with no state of their own, so that the model still pickles and copies.
def _enter_head(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        heads.running.add(id(module))


def _leave_head(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        heads.running.discard(id(module))


def _remove_hooks(module: nn.Module) -> None:
    """By function and not by handle, which a copy of the model would not share."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_enter_head, _leave_head)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
