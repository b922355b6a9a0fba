"""FSDP2: each rank holds a part of every weight, gradient and optimiser state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .ranks import Ranks


class ShardedModel:
    """Shards a model in place with FSDP2.

    A layer gathers its weights for each forward or backward pass. The root's stay gathered after the model's forward,
    because the output head is used after it.
    """

    def __init__(self, model: Any, layer_classes: Collection[str], ranks: Ranks) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device = model.device
        mesh = init_device_mesh(device.type, (ranks.count,))
        self._layers: list[Any] = [module for module in model.modules() if type(module).__name__ in layer_classes]
        for layer in reversed(self._layers):
            fully_shard(layer, mesh=mesh)
        self._root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=False)
        # FSDP notes which weights train at the first forward pass, and during a reference's none does.
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
        self._is_unsharded = False
        self.end_forward()

    def end_forward(self) -> None:
        """Reshard the root. Without a backward pass, it would keep weights that the next step makes stale."""
        if not self._is_unsharded:
            self._root.reshard()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Keep all weights gathered, so that each rank may run any number of forward passes without the others."""
        if self._is_unsharded:
            yield
            return
        self._set_unsharded(True)
        try:
            for module in (self._root, *self._layers):
                module.unshard()
            yield
        finally:
            self._set_unsharded(False)
            for module in (self._root, *self._layers):
                module.reshard()

    def _set_unsharded(self, is_unsharded: bool) -> None:
        self._is_unsharded = is_unsharded
        for layer in self._layers:
            layer.set_reshard_after_forward(not is_unsharded, recurse=False)


def gathered(value: Any, keep: bool = True) -> Any:
    """Gather a sharded tensor, or those in nested dicts, to the host. Every rank must call it.

    A rank that passes `keep=False` gets None for each of them. Other values are returned as they are.
    """
    if isinstance(value, dict):
        return {key: gathered(item, keep) for key, item in value.items()}
    if not hasattr(value, "full_tensor"):
        return value
    full = value.detach().full_tensor()
    return full.cpu() if keep else None


def shard_like(full: Tensor, weight: Any) -> Tensor:
    """Return this rank's shard of `full` if `weight` is sharded and has the same shape, or else `full`."""
    if not hasattr(weight, "placements") or full.shape != weight.shape:
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
