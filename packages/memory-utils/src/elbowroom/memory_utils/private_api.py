"""Every use of private or undocumented API of PyTorch, transformers or TRL in this package.

`tests/test_private_api.py` has a contract test for each function here, and for three uses that cannot move here:

- `budget/allocator_hook.c` relies on `libc10.so` allocating CPU tensors through `posix_memalign`.
- `microbatch/ddp.py` reads the `process_group`, `device` and `static_graph` attributes of a DDP wrapper.
- `training/trainer.py` overrides the four methods with which transformers' `Trainer` saves and loads its state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

_TRL_HEAD_COLUMNS = "_CHUNKED_LOGPROB_CHUNK_SIZE"


def tensor_version(tensor: Tensor) -> int:
    """Return a counter that goes up whenever `tensor` is modified in place."""
    return tensor._version


def foreach_copy(targets: list[Tensor], sources: tuple[Tensor, ...]) -> None:
    """Copy every source into its target, with fewer kernel launches than a loop needs."""
    torch._foreach_copy_(targets, sources)


def clear_cublas_workspaces() -> None:
    """Free cuBLAS's workspaces, which PyTorch counts as allocated memory."""
    torch._C._cuda_clearCublasWorkspaces()


def graph_leaves(outputs: list[Tensor]) -> list[Tensor]:
    """Return the leaf tensors whose gradients a backward pass from `outputs` would update.

    Leaves inside a reentrant checkpoint are missed, because that part of the graph is only built during backward.
    """
    leaves = [output for output in outputs if output.is_leaf]
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if edges := node.next_functions:
                pending += [next_node for next_node, _ in edges]
            elif (leaf := getattr(node, "variable", None)) is not None:
                leaves.append(leaf)
    return leaves


def ddp_synced_parameters(ddp: Any) -> list[Tensor]:
    """Return the parameters whose gradients a DDP wrapper would average now. Inside `no_sync()` there are none."""
    if not ddp.require_backward_grad_sync:
        return []
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]


def ddp_has_comm_hook(ddp: Any) -> bool:
    """Return whether a communication hook is registered on a DDP wrapper."""
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


@contextmanager
def ddp_without_collectives(ddp: Any) -> Iterator[None]:
    """Let every rank run a different number of forward and backward passes through a DDP wrapper.

    Even under `no_sync()`, DDP's forward may rebuild its buckets and broadcast buffers. Both are collectives, so they
    run once on entry instead.
    """
    ddp.reducer._rebuild_buckets()
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    ddp.require_forward_param_sync = False
    try:
        with ddp.no_sync():
            yield
    finally:
        ddp.require_forward_param_sync = ddp.require_backward_grad_sync


def trl_metrics(trainer: Any) -> dict[str, dict[str, list[float]]]:
    """Return the values that one of TRL's trainers will average into its next log, by mode and name."""
    return getattr(trainer, "_metrics", {})


def trl_token_count_restorer(trainer: Any) -> Callable[[], None]:
    """Return a function that puts a TRL trainer's count of tokens back as it is now."""
    count = {name: value for name, value in vars(trainer).items() if name == "_total_train_tokens"}
    return lambda: vars(trainer).update(count)


def narrow_trl_head(model: Any, columns: int) -> None:
    """Make the fused head that TRL has put on this one model take at most `columns` of the vocabulary at a time.

    TRL has that width as a constant of its module, so the model gets a copy of the function with its own globals.
    """
    fused = getattr(vars(model).get("forward"), "__func__", None)
    if isinstance(fused, FunctionType) and fused.__globals__.get(_TRL_HEAD_COLUMNS, 0) > columns:
        names = fused.__globals__ | {_TRL_HEAD_COLUMNS: columns}
        narrow = FunctionType(fused.__code__, names, None, fused.__defaults__, fused.__closure__)
        narrow.__kwdefaults__ = fused.__kwdefaults__
        model.forward = MethodType(update_wrapper(narrow, fused), model)


def attention_implementation(model: Any) -> str | None:
    """Return the name of the attention that a transformers model was loaded with."""
    return model.config._attn_implementation  # type: ignore[no-any-return]
