"""Under DDP each rank runs its own pieces, with no collective among them. Ranks meet only before and after."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..reach import holders_in
from .gradients import Gradients

_BUCKET = 2**23  # bytes. Smaller gradients travel together


class Alone:
    size = 1

    def total(self, values: Sequence[float]) -> list[float]:
        return list(values)

    @contextmanager
    def apart(self) -> Iterator[None]:
        yield

    def prepare(self, gradients: Gradients, has_failed: bool) -> bool:
        """Whether any rank has failed."""
        return has_failed

    def average(self) -> None:
        pass


class Replicas(Alone):
    def __init__(self, model: DistributedDataParallel) -> None:
        self._model: Any = model
        self._group, self.size = model.process_group, dist.get_world_size(model.process_group)
        self._dense: list[Tensor] = []
        self._sparse: list[Tensor] = []
        self._bucket: Tensor | None = None

    def total(self, values: Sequence[float]) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._model.device)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """What DDP does together in a forward is done here, once, as ranks run different numbers of those."""
        model = self._model
        model.reducer._rebuild_buckets()
        if model.will_sync_module_buffers():
            model._sync_buffers()
        model.require_forward_param_sync = False
        try:
            with model.no_sync():
                yield
        finally:
            model.require_forward_param_sync = model.require_backward_grad_sync

    def prepare(self, gradients: Gradients, has_failed: bool) -> bool:
        """All that averaging needs is allocated here, while a failure can still be shared."""
        own = [each for each in self._model._module_parameters if each.requires_grad]
        own = own if self._model.require_backward_grad_sync else []  # in the caller's `no_sync`
        grads = [each.grad if each.grad is not None else gradients.earlier(each) for each in own]
        kinds = [(grad is not None, grad is not None and grad.is_sparse) for grad in grads]
        failures, *counts = self.total([has_failed, *(flag for kind in kinds for flag in kind)])
        if failures:
            return True
        self._dense, self._sparse = [], []
        try:
            for parameter, grad, used, sparse in zip(own, grads, counts[::2], counts[1::2], strict=True):
                if used and grad is None:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros.to_sparse(1) if sparse else zeros
                if used:
                    (self._sparse if sparse else self._dense).append(parameter)
            size = min(sum(each.nbytes for each in self._dense), _BUCKET)
            self._bucket = torch.empty(size + -size % 16, dtype=torch.uint8, device=self._model.device)
        except BaseException:
            self.total([1])
            raise
        return bool(self.total([0])[0])

    @torch.no_grad()
    def average(self) -> None:
        waiting: list[Tensor] = []
        size = 0
        for parameter in self._dense:
            grad: Any = parameter.grad
            if waiting and (size + grad.nbytes > _BUCKET or grad.dtype != waiting[0].dtype):
                self._average(waiting)
                waiting, size = [], 0
            waiting.append(grad.as_strided((grad.numel(),), (1,)))  # dense, and in its parameter's order
            size += grad.nbytes
        if waiting:
            self._average(waiting)
        for parameter in self._sparse:
            grad = parameter.grad
            dist.all_reduce(grad.div_(self.size), group=self._group)
        self._bucket = None

    def _average(self, grads: list[Tensor]) -> None:
        assert self._bucket is not None
        flat, sizes = grads[0], [len(each) for each in grads]
        if len(grads) > 1:
            flat = torch.cat(grads, out=self._bucket.view(flat.dtype)[: sum(sizes)])
        dist.all_reduce(flat.div_(self.size), group=self._group)
        if len(grads) > 1:
            torch._foreach_copy_(grads, flat.split(sizes))


def ranks_of(model: nn.Module) -> Alone:
    modules = list(model.modules())
    wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
    kinds = {kind.__name__ for module_class in set(map(type, modules)) for kind in module_class.__mro__}
    refused = {
        "FSDP": bool(kinds & {"FSDPModule", "FullyShardedDataParallel"}),
        "SyncBatchNorm": bool(wrappers) and "SyncBatchNorm" in kinds,
        "more than one DDP wrapper": len(wrappers) > 1,
        "DDP's `static_graph`": any(each.static_graph for each in wrappers),
        "DDP's communication hooks": any(each._get_ddp_logging_data().get("comm_hook") for each in wrappers),
    }
    for name, is_used in refused.items():
        if is_used:
            raise ValueError(f"With {name}, ranks talk during each pass, so one cannot shrink its pieces alone.")
    return Replicas(wrappers[0]) if wrappers else Alone()


@contextmanager
def refusing_others(model: nn.Module, loss_fn: object) -> Iterator[None]:
    """Another DDP wrapper would talk in each piece's backward, and hang if ranks have more pieces or fewer."""

    def refuse(*_: Any) -> None:
        if torch.is_grad_enabled():
            raise ValueError(
                "The loss runs a DDP wrapper that `MicroBatcher` was not given. Give it the wrapped model."
            )

    with ExitStack() as hooks:
        for holder in holders_in([loss_fn]) if dist.is_available() and dist.is_initialized() else ():
            if isinstance(holder, DistributedDataParallel) and not any(each is holder for each in model.modules()):
                hooks.enter_context(holder.register_forward_pre_hook(refuse))
        yield
