"""The few calls that the tiers need of a GPU. Tests put a simulated one in its place."""

from typing import Any

import torch
from torch import Tensor


class Gpu:
    """Its streams have `wait_stream`, `wait_event`, `record_event` and `synchronize`."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def device_memory(self, size: int) -> Tensor:
        """Work that is queued on the current stream may still be using it."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def host_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def copy(self, pairs: list[tuple[Tensor, Tensor]], stream: Any) -> None:
        """Queue a copy of each (target, source)."""
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def note_use(self, tensor: Tensor, stream: Any) -> None:
        """So that the allocator does not hand it out again before `stream` is done with it."""
        tensor.record_stream(stream)
