"""The route between a GPU and the disk."""

import threading
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .disk import Job
from .extents import Extent, split_extents
from .file import PAGE, ScratchFile
from .gpu import Gpu

_STAGING_BYTES = 2**24  # This includes one page for alignment.


class StagedRoute:
    """Moves a GPU's bytes to and from the scratch file through a small host buffer per worker.

    A job ends only after its copies have ended, so code that waits for a job need not also wait on a stream.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._workers = threading.local()

    def page_offset(self, payload: Tensor) -> int:
        return 0

    def write_job(self, payload: Tensor, streams: Collection[Any]) -> Job:
        return self._job(payload, [stream.record_event() for stream in streams], is_write=True)

    def read_job(self, size: int, page_offset: int) -> tuple[Tensor, Job]:
        payload = self._gpu.device_memory(size)
        return payload, self._job(payload, [self._gpu.current_stream().record_event()], is_write=False)

    def prepare_use(self, payload: Tensor) -> None:
        self._gpu.record_stream(payload, self._gpu.current_stream())

    def _job(self, payload: Tensor, ready_events: list[Any], is_write: bool) -> Job:
        """Return a job that waits for `ready_events`, then writes or reads `payload` one buffer at a time."""
        reference = weakref.ref(payload)  # The transfer keeps the payload alive until the job ends.

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            if not hasattr(self._workers, "buffer"):
                self._start_worker()
            stream, buffer = self._workers.stream, self._workers.buffer
            tensor = reference()
            assert tensor is not None
            for event in ready_events:
                stream.wait_event(event)  # Earlier kernels may still be using the tensor's memory.
            for offset, start, length in split_extents(extents, buffer.numel()):
                part = tensor[offset : offset + length]
                staged = buffer[: part.numel()]
                if not is_write:
                    file.read(buffer.data_ptr(), start, length)
                self._gpu.copy([(staged, part) if is_write else (part, staged)], stream)
                stream.synchronize()
                if is_write:
                    file.write(buffer.data_ptr(), start, length)

        return job

    def _start_worker(self) -> None:
        """Give the calling worker a stream and a page-aligned staging buffer."""
        try:
            memory = self._gpu.host_memory(_STAGING_BYTES)
        except (MemoryError, RuntimeError):  # The buffer could not be pinned.
            memory = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu")
        self._workers.stream = self._gpu.new_stream()
        self._workers.buffer = memory[-memory.data_ptr() % PAGE :][: _STAGING_BYTES - PAGE]
