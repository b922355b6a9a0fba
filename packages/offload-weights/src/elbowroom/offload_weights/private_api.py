"""Every use of private or undocumented library API in this package. `tests/test_private_api.py` tests each contract.

Four more dependencies cannot live here, and have contract tests too:

- `LazyTensor` and `StreamedTensor` override `__torch_dispatch__`. It receives `OpOverload` objects, of which they read
  `is_view`, `tags`, `namespace` and `overloadpacket`.
- `StreamedTensor` overrides the `data` and `requires_grad` properties of `Tensor`.
- `StorageStub` has a `_cdata` attribute, by which PyTorch and other libraries tell storages apart.
- transformers' `from_pretrained` makes the tensor subclasses in its `state_dict` into parameters without reading them.
"""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

__all__ = ["WeakIdKeyDictionary", "tree_leaves", "tree_map_only"]  # These three are re-exported unchanged.

TO_COPY = torch.ops.aten._to_copy.default
"""The operator that `Tensor.to` and autocast dispatch to."""

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
"""The operator that returns a view although its schema does not say so."""

PARAMETER_FLAG = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as an `nn.Parameter`."""

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, this sends every operation straight to `__torch_dispatch__`."""

make_wrapper_subclass = Tensor._make_wrapper_subclass
"""Make an instance of a tensor subclass that has a shape, strides, dtype and device, but no memory."""

swap_tensor_impl = torch._C._swap_tensor_impl
"""Exchange the contents of two tensor objects, even if a graph refers to one of them."""

shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
"""Tell whether two tensors have the same storage."""

backward_pass_id = torch._C._current_graph_task_id
"""Return a number that identifies the running backward pass, or -1 outside of backward."""

after_backward = torch.autograd.Variable._execution_engine.queue_callback
"""Call a function when the running backward pass has ended, before `backward` returns."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SPARE_KEY = "CustomRNGKeyId"  # None of PyTorch's tensors has this dispatch key.
_CALL_CODE = nn.Module._call_impl.__code__, BackwardCFunction.apply.__code__


def schema_of(func: Any) -> Any:
    """Return an operator's schema. It has `is_mutable`, and `arguments` that have a `name` and an `alias_info`."""
    return func._schema


def is_composite(func: Any) -> Any:
    """Tell whether an operator is implemented in terms of other operators, as `reshape` is."""
    return func.has_kernel_for_dispatch_key(_COMPOSITE)


def decompose(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite operator, so that the operators that it consists of are dispatched one by one."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def is_view(tensor: Tensor) -> bool:
    """Tell whether autograd knows `tensor` as a view of another tensor."""
    return tensor._base is not None


def rebind_hooks(tensor: Tensor) -> None:
    """Register a tensor object's gradient hooks with its present contents, after `swap_tensor_impl`."""
    if tensor.requires_grad:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)


def checkpoint_offset(meta: Tensor) -> int:
    """Return where a storage's bytes start in the file, for a tensor that `torch.load` put on the meta device."""
    return meta.untyped_storage()._checkpoint_offset  # type: ignore[return-value]


def empty_pinned_cache() -> None:
    """Return the unused pinned memory in PyTorch's cache to the system."""
    torch._C._host_emptyCache()


def running_calls() -> list[int]:
    """Return the ids of the modules and custom backward functions on this thread's call stack, innermost first."""
    frame: Any = sys._getframe()
    calls = []
    while frame := frame.f_back:
        if frame.f_code in _CALL_CODE:
            calls.append(id(frame.f_locals["self"]))
    return calls


def skip_compilation(function: Any) -> None:
    """Make `torch.compile` run `function`, and all that it calls, eagerly.

    The public `torch.compiler.disable` would import the compiler, and would add time to every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


@cache
def data_assignment_guard(fallback: Any) -> tuple[dict[str, Any], torch.library.Library]:
    """Make `fallback` handle every operation on a plain tensor whose `data` was set to a wrapper subclass.

    PyTorch allows `plain.data = wrapper` silently, and the next use of `plain` would read from address 0. The
    assignment also copies dispatch keys. So the wrapper carries a spare key that its own operations never reach.

    Returns:
        Keyword arguments for `make_wrapper_subclass`, and the registration, which the cache keeps alive.
    """
    library = torch.library.Library("_", "IMPL")
    library.fallback(fallback, _SPARE_KEY)
    return {"_extra_dispatch_keys": torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_SPARE_KEY))}, library
