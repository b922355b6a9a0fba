"""FSDP2: each rank holds a part of every weight, gradient and optimiser state."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .ranks import Ranks


class Shards:
    """Layers gather their weights for each pass. The rest stays gathered through one, as the head is used after it."""

    def __init__(self, model: Any, layer_classes: Collection[str], ranks: Ranks) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        device = model.device
        mesh = init_device_mesh(device.type, (ranks.count,))
        self._layers: list[Any] = [each for each in model.modules() if type(each).__name__ in layer_classes]
        for layer in reversed(self._layers):
            fully_shard(layer, mesh=mesh)
        self._root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=False)
        with torch.no_grad():  # FSDP notes at the first forward which weights train, and a reference's has none
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=False)
        self._is_whole = False
        self.end_pass()

    def end_pass(self) -> None:
        """Without a backward, the root would keep weights that the next step makes stale."""
        if not self._is_whole:
            self._root.reshard()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, no forward waits for another rank, so each may make as many as it needs."""
        self._keep(True)
        try:
            for module in (self._root, *self._layers):
                module.unshard()
            yield
        finally:
            self._keep(False)
            for module in (self._root, *self._layers):
                module.reshard()

    def _keep(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        for layer in self._layers:
            layer.set_reshard_after_forward(not is_whole, recurse=False)


def gathered(value: Any, keep: bool = True) -> Any:
    """Each sharded tensor in it comes whole to the host, or is None without `keep`. Every rank must call it."""
    if isinstance(value, dict):
        return {key: gathered(each, keep) for key, each in value.items()}
    if not hasattr(value, "full_tensor"):
        return value
    whole = value.detach().full_tensor()
    return whole.cpu() if keep else None


def shard_like(whole: Tensor, weight: Tensor) -> Tensor:
    """This rank's part, where `weight` is sharded and has that shape."""
    own: Any = weight
    if not hasattr(own, "placements") or whole.shape != own.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.to(own.device), own.device_mesh, own.placements, src_data_rank=None)
