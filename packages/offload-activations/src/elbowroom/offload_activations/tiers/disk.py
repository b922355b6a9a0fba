"""The disk tier, which writes and reads a scratch file on background threads."""

import ctypes
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from .extents import Extent, Extents, split_extents
from .file import PAGE, ScratchFile
from .host_memory import HeapTrimmer, ReadBuffers, huge_page_buffer
from .place import default_folder

Job = Callable[[ScratchFile, list[Extent]], None]  # A job runs on a worker thread, and holds no tensor.

_THREADS = 2  # Two keep the disk busy. Every thread that wakes briefly takes a core from the model.
_LARGEST_REQUEST, _STAGING_BYTES = 2**26, 2**23


class Route(Protocol):
    """How one type of device moves its bytes to and from the scratch file."""

    def page_offset(self, payload: Tensor) -> int:
        """Return the number of padding bytes that go into the file before the payload."""

    def write_job(self, payload: Tensor, streams: Collection[Any]) -> Job:
        """Return the job that writes `payload` once `streams` have finished producing it."""

    def read_job(self, size: int, page_offset: int) -> tuple[Tensor, Job]:
        """Return a new tensor of `size` bytes, and the job that fills it."""

    def prepare_use(self, payload: Tensor) -> None:
        """Declare that a payload that was read back will be used on the current stream."""


class HostRoute:
    """The route for a CPU. A tensor comes back at the same offset within a page, so it keeps its alignment.

    Writes go through a staging buffer in huge pages, because a tensor's scattered small pages are slow for direct I/O.
    """

    def __init__(self) -> None:
        self._heap, self._buffers = HeapTrimmer(), ReadBuffers()
        self._workers = threading.local()

    def page_offset(self, payload: Tensor) -> int:
        return payload.data_ptr() % PAGE

    def write_job(self, payload: Tensor, streams: Collection[Any]) -> Job:
        self._heap.add_moved_bytes(payload.numel())
        address = payload.data_ptr() - self.page_offset(payload)

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            if not hasattr(self._workers, "staging"):
                self._workers.staging = ctypes.c_char.from_buffer(huge_page_buffer(_STAGING_BYTES))
            staging = ctypes.addressof(self._workers.staging)
            for offset, file_offset, length in split_extents(extents, _STAGING_BYTES):
                ctypes.memmove(staging, address + offset, length)
                file.write(staging, file_offset, length)

        return job

    def read_job(self, size: int, page_offset: int) -> tuple[Tensor, Job]:
        self._heap.add_moved_bytes(size)
        buffer = self._buffers.allocate(_whole_pages(page_offset + size))
        payload = torch.frombuffer(buffer, dtype=torch.uint8, count=size, offset=page_offset)
        address = payload.data_ptr() - page_offset

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            for offset, file_offset, length in split_extents(extents, _LARGEST_REQUEST):
                file.read(address + offset, file_offset, length)

        return payload, job

    def prepare_use(self, payload: Tensor) -> None:
        """Do nothing, because a CPU has no streams."""


class DiskTier:
    """A tier in a scratch file. Freed space is reused, so the file grows only to the size that one step needs."""

    def __init__(self, route: Route, folder: Path | None, background: bool, enter_thread: Any = None) -> None:
        self.route, self.extents = route, Extents()
        self._folder = folder
        self._workers = ThreadPoolExecutor(_THREADS, "elbowroom-offload", enter_thread) if background else None

    @cached_property
    def file(self) -> ScratchFile:
        return ScratchFile(self._folder or default_folder())

    def current_stream(self) -> None:
        """Return None, because a CPU has no streams."""

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        """Do nothing. The scheduler uses this tier directly only for a CPU, which has no streams."""

    def store(self, payload: Tensor, streams: Collection[Any]) -> "_OnDisk":
        return _OnDisk(self, payload, streams)

    def submit(self, job: Job, extents: list[Extent]) -> Future[OSError | None]:
        """Run a job on a worker, or right away if there are none. The future's result is the job's error, if any."""
        # The pool holds `run` until after a waiter wakes, so `run` must let go of the job and its pinned buffers.
        file, pending = self.file, [job]

        def run() -> OSError | None:
            try:
                pending.pop()(file, extents)
            except OSError as error:  # If raised, its traceback would keep the waiting frames alive.
                return OSError(error.errno, error.strerror or str(error), str(file.folder))
            return None

        if self._workers is not None:
            return self._workers.submit(run)
        done: Future[OSError | None] = Future()
        done.set_result(run())
        return done


class _Transfer:
    """A running read or write. It keeps the tensor alive for as long as a worker may touch its memory."""

    def __init__(self, future: Future[OSError | None], tensor: Tensor, route: Route) -> None:
        self.future, self._route = future, route
        # The callback shares these lists, so the future keeps the tensor alive even if this object is dropped.
        self._held = held = [tensor]
        self._is_dropped = dropped = [False]
        future.add_done_callback(lambda _: held.clear() if dropped[0] else None)

    def wait(self) -> Tensor:
        """Wait for the job and return the tensor, or raise the job's `OSError`."""
        if error := self.future.result():
            raise OSError(*error.args, error.filename)
        return self._held.pop()

    def finish(self) -> Tensor:
        payload = self.wait()
        self._route.prepare_use(payload)
        return payload

    def abandon(self) -> None:
        self._is_dropped[0] = True
        if self.future.cancel() or self.future.done():
            self._held.clear()


class _OnDisk:
    """A `StoredCopy` in the scratch file."""

    def __init__(self, tier: DiskTier, payload: Tensor, streams: Collection[Any]) -> None:
        self._tier, self._size, self._page_offset = tier, payload.numel(), tier.route.page_offset(payload)
        _ = tier.file  # If the file cannot be opened, that must fail before any space is allocated.
        self._extents = tier.extents.allocate(_whole_pages(self._page_offset + self._size)) or []
        self._write = _Transfer(tier.submit(tier.route.write_job(payload, streams), self._extents), payload, tier.route)

    def finish(self) -> None:
        self._write.wait()

    def fetch(self) -> _Transfer:
        payload, job = self._tier.route.read_job(self._size, self._page_offset)
        return _Transfer(self._tier.submit(job, self._extents), payload, self._tier.route)

    def discard(self) -> None:
        # The space is free once the write ends. A read that is still running has been abandoned.
        allocator, extents = self._tier.extents, self._extents
        self._write.abandon()
        self._write.future.add_done_callback(lambda _: allocator.free(extents))


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE
