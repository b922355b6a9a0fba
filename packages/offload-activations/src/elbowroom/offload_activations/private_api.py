"""Every use of private PyTorch API in this package. `tests/test_private_api.py` has a contract test for each."""

import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

# `torch.compile`, FSDP and the checkpoint wrapper keep the module that they wrap under these names.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

backward_pass_id = torch._C._current_graph_task_id
"""Return a number that identifies the running backward pass, or -1 outside of backward."""

storage_use_count = torch._C._storage_Use_Count
"""Count the references to the storage with a given `storage_id`: one per tensor, and one for its Python object."""

negative_view = torch._neg_view
"""Return a view of a tensor with the negative bit set, as `conj` does for the conjugate bit."""

is_zero_tensor = Tensor._is_zerotensor
"""Tell whether a tensor is one of autograd's all-zero tensors, which have no memory."""


def storage_id(storage: UntypedStorage) -> int:
    """Identify a live storage. Unlike `data_ptr`, the result does not depend on where its bytes are."""
    return int(storage._cdata)


def version_of(tensor: Tensor) -> int:
    """Return autograd's count of in-place edits, which a tensor shares with its views and detached aliases."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, or None."""
    return tensor._base


def empty_pinned_cache() -> None:
    """Return the unused pinned memory in PyTorch's cache to the system."""
    torch._C._host_emptyCache()


def skip_compilation(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keep `torch.compile` from tracing a hook that runs between two graphs, without importing the compiler."""
    return torch.compiler.disable(hook) if "torch._dynamo" in sys.modules else hook


def remove_forward_hooks(module: nn.Module, functions: Container[Any]) -> None:
    """Remove `functions` from a module's forward hooks and pre-hooks. A copied module has no handles to do it with."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)
