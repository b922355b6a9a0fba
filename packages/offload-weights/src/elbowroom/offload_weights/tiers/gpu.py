"""The tier for a GPU. It copies on a side stream, directly from pinned memory or through pinned staging buffers.

All copies share one stream, so loads that reuse a slot of the device buffer run in order. A weight that is stored in a
narrower dtype crosses the link in that one, and is widened on the device.
"""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from ..private_api import empty_pinned_cache
from .arena import Arena
from .source import Source

_THREADS = 3
_STAGING_BYTES = 2**24  # Each thread has two such buffers, and fills one while the other is copied.
_WIDENING_BYTES = 2**22  # Narrow values pass through a device buffer of this size.


class Gpu:
    """The CUDA calls that the tier makes. Tests replace them with a simulated GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def enter_thread(self) -> None:
        """Select this GPU in a new thread, which would otherwise create a CUDA context on GPU 0."""
        torch.cuda.set_device(self._device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def device_memory(self, size: int) -> Tensor:
        """Allocate bytes on the device. Kernels queued on the current stream may still be using that memory."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def pinned_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release_pinned_memory(self) -> None:
        """Return freed pinned memory to the system. PyTorch would otherwise keep it in its cache."""
        empty_pinned_cache()

    def copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        with torch.cuda.stream(stream), torch.inference_mode():
            target.copy_(source, non_blocking=True)


class GpuTier:
    """Loads weights into slots of one device buffer of `capacity` bytes."""

    def __init__(self, gpu: Gpu, capacity: int) -> None:
        self.gpu, self.arena, self.side_stream = gpu, Arena(capacity), gpu.new_stream()
        self.buffer = self._new_buffer(capacity)
        self.workers = ThreadPoolExecutor(_THREADS, "elbowroom-weights", gpu.enter_thread)
        self._per_thread = threading.local()
        self._in_flight: deque[tuple[Any, Source]] = deque()
        self._widening: Tensor | None = None
        self._widening_lock = threading.Lock()  # It keeps a piece's two copies together in the stream.

    def prefetch_bytes(self, free: int) -> int:
        return free

    def start(self, source: Source, first: int, stop: int) -> "_GpuLoad | None":
        size = (stop - first) * source.dtype.itemsize
        if (slot := self.arena.allocate(size)) is None:
            return None
        load = _GpuLoad(self, slot, self.buffer[slot : slot + size].view(source.dtype))
        source = source.narrowest()
        if source.dtype != load.values.dtype and self._widening is None:
            self._widening = self._new_buffer(_WIDENING_BYTES)
        if source.is_usable_in_place and source.runs[0].backing.is_pinned:
            load.copied = self._copy_pinned(load.values, source, first)
        else:
            step = _STAGING_BYTES // source.dtype.itemsize
            load.jobs = [
                self.workers.submit(self._copy_staged, part, source, first + index * step)
                for index, part in enumerate(load.values.split(step))
            ]
        return load

    def close(self) -> None:
        self.workers.shutdown()
        self.side_stream.synchronize()  # Copies must end before their buffers are freed.
        self.gpu.release_pinned_memory()

    def _new_buffer(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            buffer = self.gpu.device_memory(size)
        self.side_stream.wait_stream(self.gpu.current_stream())  # The new memory may still be in use.
        return buffer

    def _send(self, target: Tensor, pinned: Tensor) -> None:
        """Queue a copy from pinned memory, which may have a narrower dtype."""
        if self._widening is None or pinned.dtype == target.dtype:
            self.gpu.copy(target, pinned, self.side_stream)
            return
        narrow = self._widening.view(pinned.dtype)
        for part, values in zip(target.split(len(narrow)), pinned.split(len(narrow)), strict=True):
            with self._widening_lock:
                self.gpu.copy(narrow[: len(values)], values, self.side_stream)
                self.gpu.copy(part, narrow[: len(values)], self.side_stream)

    def _copy_pinned(self, target: Tensor, source: Source, first: int) -> Any:
        """Queue a copy straight from pinned memory, and return its event."""
        self._send(target, source.runs[0].part(first, first + target.numel()).values())
        # The source is kept alive until the copy ends, because an edit may replace it meanwhile.
        self._in_flight.append((copied := self.side_stream.record_event(), source))
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        return copied

    def _copy_staged(self, target: Tensor, source: Source, first: int) -> Any:
        """On a worker, read into a staging buffer, queue a copy from there, and return its event."""
        if not hasattr(self._per_thread, "buffers"):
            self._per_thread.buffers = deque((self.gpu.pinned_memory(_STAGING_BYTES), None) for _ in range(2))
        buffers = self._per_thread.buffers
        buffers.rotate()
        staging, copied = buffers[0]
        if copied is not None:
            copied.synchronize()  # The buffer's previous copy must end before it is overwritten.
        self._send(target, source.copy_to(staging.view(source.dtype)[: len(target)], first))
        buffers[0] = staging, (copied := self.side_stream.record_event())
        return copied


class _GpuLoad:
    """A `Load` into one slot of the device buffer."""

    def __init__(self, tier: GpuTier, slot: int, values: Tensor) -> None:
        self._tier, self._slot, self.values = tier, slot, values
        self.copied: Any = None
        self.jobs: list[Any] = []  # Each job returns the event of its copy.
        self._streams: list[Any] = []

    def finish(self) -> Tensor:
        if (stream := self._tier.gpu.current_stream()) not in self._streams:
            for copied in [job.result() for job in self.jobs] or [self.copied]:
                stream.wait_event(copied)  # The values must not be read before the copy ends.
            self._streams.append(stream)
        return self.values

    def release(self) -> None:
        # Running jobs must queue their copies before the next load into this slot does.
        wait([job for job in self.jobs if not job.cancel()])
        for stream in self._streams:
            self._tier.side_stream.wait_stream(stream)  # The slot must not be overwritten while it is read.
        self._tier.arena.free(self._slot)
