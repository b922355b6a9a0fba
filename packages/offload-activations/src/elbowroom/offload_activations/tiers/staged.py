"""Between a GPU and the disk, through a small host buffer for each worker."""

import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .disk import Job
from .extents import Extent, cut
from .file import PAGE, ScratchFile
from .gpu import Gpu

_BUFFER = 2**24  # with room to align it


class StagedRoute:
    """A job ends only when its copies have, so whoever waits for the job needs no wait on a stream."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.enter_thread: Callable[[], None] | None = gpu.enter_thread
        self._workers = threading.local()

    def lead(self, payload: Tensor) -> int:
        return 0

    def writing(self, payload: Tensor, streams: Collection[Any]) -> Job:
        return self._job(payload, [stream.record_event() for stream in streams], is_write=True)

    def reading(self, size: int, lead: int) -> tuple[Tensor, Job]:
        payload = self._gpu.device_memory(size)
        return payload, self._job(payload, [self._gpu.current_stream().record_event()], is_write=False)

    def hand_over(self, payload: Tensor) -> None:
        self._gpu.note_use(payload, self._gpu.current_stream())

    def _job(self, payload: Tensor, ready: list[Any], is_write: bool) -> Job:
        reference = weakref.ref(payload)  # the transfer holds it until the job is over

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            stream, buffer = self._own()
            tensor = reference()
            assert tensor is not None
            for event in ready:
                stream.wait_event(event)  # until the tensor is written, or its memory's last use is over
            for place, start, length in cut(extents, buffer.numel()):
                part = tensor[place : place + length]
                staged = buffer[: part.numel()]
                if not is_write:
                    file.read(buffer.data_ptr(), start, length)
                self._gpu.copy([(staged, part) if is_write else (part, staged)], stream)
                stream.synchronize()
                if is_write:
                    file.write(buffer.data_ptr(), start, length)

        return job

    def _own(self) -> tuple[Any, Tensor]:
        if not hasattr(self._workers, "own"):
            try:
                room = self._gpu.host_memory(_BUFFER)
            except (MemoryError, RuntimeError):  # it cannot be pinned
                room = torch.empty(_BUFFER, dtype=torch.uint8, device="cpu")
            self._workers.own = self._gpu.new_stream(), room[-room.data_ptr() % PAGE :][: _BUFFER - PAGE]
        own: tuple[Any, Tensor] = self._workers.own
        return own
