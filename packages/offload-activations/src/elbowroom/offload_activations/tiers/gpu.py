"""The CUDA calls that the tiers make. Tests replace them with a simulated GPU."""

import os
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..private_api import empty_pinned_cache


class Gpu:
    """One CUDA device. The tiers call `wait_stream`, `wait_event`, `record_event` and `synchronize` on its streams."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._pinned_memory: list[Tensor] = []
        weakref.finalize(self, _unpin, self._pinned_memory, device, os.getpid()).atexit = False
        # A new thread starts on GPU 0, and would create a CUDA context there when it leaves another GPU's stream.
        # This is not a method, because an idle worker would then keep this object and its pinned memory alive.
        self.enter_thread = partial(torch.cuda.set_device, device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def device_memory(self, size: int) -> Tensor:
        """Allocate bytes on the device. Kernels queued on the current stream may still be using that memory."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def host_memory(self, size: int) -> Tensor:
        """Allocate bytes on the host, pinned if enabled. Pinned memory is valid only while this object lives."""
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        if self._pinned:
            self._pinned_memory.append(memory)
        return memory

    def copy(self, pairs: list[tuple[Tensor, Tensor]], stream: Any) -> None:
        """Queue a copy on `stream` for each (target, source) pair."""
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        """Keep the allocator from reusing the tensor's memory until `stream` has finished with it."""
        tensor.record_stream(stream)


def _unpin(buffers: list[Tensor], device: torch.device, process: int) -> None:
    """Return pinned buffers to the system. PyTorch would otherwise keep them in its cache."""
    if not buffers or process != os.getpid():  # A fork cannot use CUDA.
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():  # Synchronizing is not allowed during graph capture.
            return
        torch.cuda.synchronize()  # The cache keeps a buffer that a copy is still using.
        for buffer in buffers:
            buffer.untyped_storage().resize_(0)  # The tier's views of it may be collected after this.
        empty_pinned_cache()
