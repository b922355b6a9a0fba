"""Offloading for a whole model. The output head's activations stay on the device, because backward needs them first."""

import logging
import os
from typing import Any

import torch
from torch import nn

from .hooks import OffloadActivations, thread_state
from .private_api import WRAPPER_ATTRIBUTES, remove_forward_hooks

logger = logging.getLogger(__name__)

_WRAPPED = ("module", *WRAPPER_ATTRIBUTES, "pretrained_model")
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
    """Make an `OffloadActivations` that does not offload what the model's output head and Liger modules save.

    The function registers forward hooks on those modules, and replaces the hooks of an earlier call. The manager's
    `close()` removes them. Sizes are a number of bytes, or text such as "2GiB".

    Args:
        model: The model. It may be wrapped by peft, DDP, FSDP or `torch.compile`.
        use_pin_memory: Whether to pin the host memory that receives a GPU's tensors.
        use_streams: Whether to copy in the background.
        min_offload_size: Tensors smaller than this size stay on the device.
        max_fwd_stash_size: How many of the most recent tensors may stay on the device when there is no `device_budget`.
        warn_if_no_head: Whether to log a warning if no output head is found.
        offload_dir: The folder for the scratch file. The default is a temporary folder on disk.
        device_budget: The size of the most recent tensors that stay on each device. See `OffloadActivations`.
        host_budget: The host memory for each GPU's tensors. See `OffloadActivations`.

    Returns:
        A context manager to enter around each forward pass.

    Raises:
        TypeError: If `model` is not a `torch.nn.Module`.
        ValueError: If a size or `max_fwd_stash_size` is invalid, or `offload_dir` is not a writable folder.
    """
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
            "%s has no output head with a known name, so the head's activations may be offloaded too. Run the head "
            "inside `NoOpManager()`, or pass `warn_if_no_head=False`.",
            type(model).__name__,
        )
    ligers = [m for name, m in model.named_modules() if "liger" in (name.rpartition(".")[2] + type(m).__name__).lower()]
    for module in ligers if head is None else [head, *ligers]:
        remove_forward_hooks(module, (_enter_head, _leave_head))
        manager._head_hooks.append(module.register_forward_pre_hook(_enter_head, prepend=True))
        manager._head_hooks.append(module.register_forward_hook(_leave_head, always_call=True))
    return manager


def _output_head(model: Any) -> nn.Module | None:
    """Find the output head inside any wrappers, with `get_output_embeddings` or else by its usual names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in _WRAPPED:
        if name in modules:
            return _output_head(modules[name])
    if hasattr(type(model), "get_base_model"):  # This is a peft model.
        return _output_head(model.get_base_model())
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, nn.Module):
        return head
    return next((modules[name] for name in _HEADS if name in modules), None)


# The hooks are stateless functions, so that the model can still be pickled and copied.
def _enter_head(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        thread_state.running_heads.add(id(module))


def _leave_head(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        thread_state.running_heads.discard(id(module))
