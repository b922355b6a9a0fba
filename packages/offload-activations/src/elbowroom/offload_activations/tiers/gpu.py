"""The few calls that the tiers need of a GPU. Tests put a simulated one in its place."""

import os
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor


class Gpu:
    """Its streams have `wait_stream`, `wait_event`, `record_event` and `synchronize`."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._pinned_memory: list[Tensor] = []
        weakref.finalize(self, _unpin, self._pinned_memory, device, os.getpid()).atexit = False
        # A new thread starts on GPU 0, and would open a context there as it leaves another GPU's stream. This is no
        # method, so that an idle worker does not keep the pinned memory alive.
        self.enter_thread = partial(torch.cuda.set_device, device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def device_memory(self, size: int) -> Tensor:
        """Work that is queued on the current stream may still be using it."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def host_memory(self, size: int) -> Tensor:
        """It lasts no longer than this object."""
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        if self._pinned:
            self._pinned_memory.append(memory)
        return memory

    def copy(self, pairs: list[tuple[Tensor, Tensor]], stream: Any) -> None:
        """Queue a copy of each (target, source)."""
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def note_use(self, tensor: Tensor, stream: Any) -> None:
        """So that the allocator does not hand it out again before `stream` is done with it."""
        tensor.record_stream(stream)


def _unpin(buffers: list[Tensor], device: torch.device, process: int) -> None:
    """PyTorch would keep freed pinned memory for its own later use."""
    if not buffers or process != os.getpid():  # A fork cannot use CUDA.
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():  # Nothing may wait now.
            return
        torch.cuda.synchronize()  # The cache keeps a buffer that a copy is still using.
        for buffer in buffers:
            buffer.untyped_storage().resize_(0)  # The tier's views of it may be collected after this.
        torch._C._host_emptyCache()
