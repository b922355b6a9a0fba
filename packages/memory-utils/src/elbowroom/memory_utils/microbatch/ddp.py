"""Micro-batching under DistributedDataParallel (DDP).

Ranks may run different numbers of micro-batches, so they communicate only before and after the whole batch.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..private_api import ddp_has_comm_hook, ddp_synced_parameters, ddp_without_collectives, foreach_copy
from ..reachable import reachable_holders
from .gradients import GradientStash

_BUCKET_BYTES = 2**23  # Smaller gradients are concatenated for one all-reduce.


class Ranks:
    """The ranks that share a batch. This base class is a single process, which has nothing to communicate."""

    world_size = 1

    def sum(self, values: list[float]) -> list[float]:
        """Sum `values` elementwise over all ranks."""
        return values

    def without_collectives(self) -> AbstractContextManager[None]:
        """Return a context in which the model's forward and backward do not communicate."""
        return nullcontext()

    def prepare_average(self, stash: GradientStash, has_failed: bool) -> bool:
        """Allocate what `average_gradients` needs, and return whether any rank has failed.

        Allocating here lets a rank that runs out of memory still tell the others.
        """
        return has_failed

    def average_gradients(self) -> None:
        """Replace the model's gradients by their mean over all ranks."""


class DDPRanks(Ranks):
    """The ranks of a DDP wrapper's process group."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._group, self.world_size = ddp.process_group, dist.get_world_size(ddp.process_group)
        self._dense: list[Any] = []
        self._sparse: list[Any] = []
        self._bucket: Any = None

    def sum(self, values: list[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._ddp.device)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def without_collectives(self) -> AbstractContextManager[None]:
        return ddp_without_collectives(self._ddp)

    def prepare_average(self, stash: GradientStash, has_failed: bool) -> bool:
        parameters = ddp_synced_parameters(self._ddp)
        grads = [stash.stashed.get(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
        flags = [flag for grad in grads for flag in (grad is not None, grad is not None and grad.is_sparse)]
        failures, *counts = self.sum([has_failed, *flags])
        if failures:
            return True
        self._dense, self._sparse = [], []
        try:
            for parameter, grad, used, sparse in zip(parameters, grads, counts[::2], counts[1::2], strict=True):
                if used and grad is None:  # Only other ranks used this parameter.
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros.to_sparse(1) if sparse else zeros
                if used:
                    (self._sparse if sparse else self._dense).append(parameter)
            size = min(sum(parameter.nbytes for parameter in self._dense), _BUCKET_BYTES)
            # The size is padded, so that the bucket can be viewed as any dtype.
            self._bucket = torch.empty(size + -size % 16, dtype=torch.uint8, device=self._ddp.device)
        except BaseException:
            self.sum([1])
            raise
        return bool(self.sum([0])[0])

    @torch.no_grad()
    def average_gradients(self) -> None:
        pending: list[Tensor] = []
        size = 0
        for grad in (parameter.grad for parameter in self._dense):
            if pending and (size + grad.nbytes > _BUCKET_BYTES or grad.dtype != pending[0].dtype):
                self._average_bucket(pending)
                pending, size = [], 0
            # A gradient has its parameter's memory layout, so this flat view is the same on every rank.
            pending.append(grad.as_strided((grad.numel(),), (1,)))
            size += grad.nbytes
        if pending:
            self._average_bucket(pending)
        for parameter in self._sparse:
            dist.all_reduce(parameter.grad.div_(self.world_size), group=self._group)
        self._bucket = None

    def _average_bucket(self, grads: list[Tensor]) -> None:
        """Average flat gradients of one dtype with a single all-reduce."""
        flat, sizes = grads[0], [len(grad) for grad in grads]
        if len(grads) > 1:
            flat = torch.cat(grads, out=self._bucket.view(flat.dtype)[: sum(sizes)])
        dist.all_reduce(flat.div_(self.world_size), group=self._group)
        if len(grads) > 1:
            foreach_copy(grads, flat.split(sizes))


def ranks_of(model: nn.Module) -> Ranks:
    """Return the ranks that train `model`. Raise ValueError if they must communicate in every micro-batch."""
    modules = list(model.modules())
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    class_names = {base.__name__ for module_class in set(map(type, modules)) for base in module_class.__mro__}
    unsupported = {
        "FSDP": class_names & {"FSDPModule", "FullyShardedDataParallel"},
        "SyncBatchNorm": wrappers and "SyncBatchNorm" in class_names,
        "more than one DDP wrapper": len(wrappers) > 1,
        "DDP's `static_graph`": any(ddp.static_graph for ddp in wrappers),
        "DDP's communication hooks": any(map(ddp_has_comm_hook, wrappers)),
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"`MicroBatcher` does not support {name}: ranks would communicate in every micro-batch.")
    return DDPRanks(wrappers[0]) if wrappers else Ranks()


@contextmanager
def rejecting_other_wrappers(model: nn.Module, loss_fn: object) -> Iterator[None]:
    """Raise ValueError if `loss_fn` trains through a DDP wrapper that is not part of `model`.

    That wrapper would all-reduce in every backward, and hang once ranks run different numbers of micro-batches.
    """

    def reject(*_: Any) -> None:
        if torch.is_grad_enabled():
            raise ValueError("The loss runs a DDP wrapper that `MicroBatcher` was not given. Pass the wrapped model.")

    with ExitStack() as hooks:
        if dist.is_available() and dist.is_initialized():
            for holder in reachable_holders([loss_fn]):
                if isinstance(holder, DistributedDataParallel) and holder not in model.modules():
                    hooks.enter_context(holder.register_forward_pre_hook(reject))
        yield
