"""To a GPU, on a side stream: straight from pinned memory, or else through small pinned buffers on threads.

All copies share one stream. That keeps in order the loads that have the same place in the buffer.
"""

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from .arena import Arena
from .source import Source

_THREADS = 3
_STAGE = 2**24  # each thread has two, so that it reads into one while the other is copied


class Gpu:
    """The few calls that the tier needs. Tests put a simulated device in its place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def enter_thread(self) -> None:
        """A new thread starts on GPU 0, and would open a context there as it leaves another GPU's stream."""
        torch.cuda.set_device(self._device)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def new_stream(self) -> Any:
        return torch.cuda.Stream(self._device)

    def device_memory(self, size: int) -> Tensor:
        """Work that is queued on the current stream may still be using it."""
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def pinned_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def release_pinned_memory(self) -> None:
        """PyTorch would keep freed pinned memory for its own later use."""
        torch._C._host_emptyCache()

    def copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        with torch.cuda.stream(stream), torch.inference_mode():
            target.copy_(source, non_blocking=True)


class GpuTier:
    def __init__(self, gpu: Gpu, room: int) -> None:
        self.gpu, self.arena, self.side = gpu, Arena(room), gpu.new_stream()
        with torch.inference_mode(False):
            self.buffer = gpu.device_memory(room)
        self.side.wait_stream(gpu.current_stream())  # until that memory's last use is over
        self.workers = ThreadPoolExecutor(_THREADS, "elbowroom-weights", gpu.enter_thread)
        self._own = threading.local()
        self._in_flight: deque[tuple[Any, Source]] = deque()

    def room_ahead(self, free: int) -> int:
        return free

    def start(self, source: Source, first: int, last: int) -> "_GpuLoad | None":
        size = (last - first) * source.dtype.itemsize
        if (place := self.arena.take(size)) is None:
            return None
        load = _GpuLoad(self, place, self.buffer[place : place + size].view(source.dtype))
        if source.is_usable_in_place and source.runs[0].backing.is_pinned:
            load.copied = self._copy_pinned(load.values, source, first)
        else:
            step = _STAGE // source.dtype.itemsize
            load.jobs = [
                self.workers.submit(self._copy_staged, part, source, first + index * step)
                for index, part in enumerate(load.values.split(step))
            ]
        return load

    def close(self) -> None:
        self.workers.shutdown()
        self.side.synchronize()  # before the buffer and the stages are freed
        self.gpu.release_pinned_memory()

    def _copy_pinned(self, target: Tensor, source: Source, first: int) -> Any:
        self.gpu.copy(target, source.runs[0].part(first, first + target.numel()).values(), self.side)
        self._in_flight.append((copied := self.side.record_event(), source))  # an edit may let go of it meanwhile
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        return copied

    def _copy_staged(self, target: Tensor, source: Source, first: int) -> Any:
        if not hasattr(self._own, "stages"):
            self._own.stages = deque([self.gpu.pinned_memory(_STAGE), None] for _ in range(2))
        self._own.stages.rotate()
        stage, last_copied = own = self._own.stages[0]
        if last_copied is not None:
            last_copied.synchronize()  # before the stage is written to again
        self.gpu.copy(target, source.copy_to(stage[: target.nbytes].view(target.dtype), first), self.side)
        own[1] = self.side.record_event()
        return own[1]


class _GpuLoad:
    def __init__(self, tier: GpuTier, place: int, values: Tensor) -> None:
        self._tier, self._place, self.values = tier, place, values
        self.copied: Any = None
        self.jobs: list[Any] = []  # each gives the event of its copy
        self._users: list[Any] = []

    def finish(self) -> Tensor:
        if (stream := self._tier.gpu.current_stream()) not in self._users:
            for copied in [job.result() for job in self.jobs] or [self.copied]:
                stream.wait_event(copied)  # before it is read
            self._users.append(stream)
        return self.values

    def release(self) -> None:
        wait([job for job in self.jobs if not job.cancel()])  # so that their copies are queued before the next load's
        for stream in self._users:
            self._tier.side.wait_stream(stream)  # before its place is written to again
        self._tier.arena.give_back(self._place)
