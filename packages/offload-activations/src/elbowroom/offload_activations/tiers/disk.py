"""To disk and back, on background threads. A `Route` says how a device's bytes reach the file."""

import ctypes
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from .extents import Extent, Extents, cut
from .file import PAGE, ScratchFile
from .host_memory import HeapTrimmer, ReadBuffers, huge_page_buffer
from .place import default_folder

Job = Callable[[ScratchFile, list[Extent]], None]  # runs on a worker, and holds no tensor

_THREADS = 2  # so that the disk always has a request. Each that wakes takes a core from the model for a moment
_LARGEST_REQUEST, _STAGE = 2**26, 2**23


class Route(Protocol):
    enter_thread: Callable[[], None] | None  # Each worker calls it as it starts.

    def lead(self, payload: Tensor) -> int:
        """Bytes that go into the file before the payload's."""

    def writing(self, payload: Tensor, streams: Collection[Any]) -> Job: ...

    def reading(self, size: int, lead: int) -> tuple[Tensor, Job]:
        """A new tensor, and the job that fills it."""

    def hand_over(self, payload: Tensor) -> None:
        """It is about to be used on the current stream."""


class HostRoute:
    """A tensor comes back at the same place in a page. Its own pages are scattered, so it is written from a copy."""

    def __init__(self) -> None:
        self.enter_thread: Callable[[], None] | None = None
        self._heap, self._buffers = HeapTrimmer(), ReadBuffers()
        self._workers = threading.local()

    def lead(self, payload: Tensor) -> int:
        return payload.data_ptr() % PAGE

    def writing(self, payload: Tensor, streams: Collection[Any]) -> Job:
        self._heap.note_moved(payload.numel())
        address = payload.data_ptr() - self.lead(payload)

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            if not hasattr(self._workers, "stage"):
                self._workers.stage = ctypes.c_char.from_buffer(huge_page_buffer(_STAGE))
            stage = ctypes.addressof(self._workers.stage)
            for place, start, length in cut(extents, _STAGE):
                ctypes.memmove(stage, address + place, length)
                file.write(stage, start, length)

        return job

    def reading(self, size: int, lead: int) -> tuple[Tensor, Job]:
        self._heap.note_moved(size)
        payload = torch.frombuffer(
            self._buffers.take(_whole_pages(lead + size)), dtype=torch.uint8, count=size, offset=lead
        )
        address = payload.data_ptr() - lead

        def job(file: ScratchFile, extents: list[Extent]) -> None:
            for place, start, length in cut(extents, _LARGEST_REQUEST):
                file.read(address + place, start, length)

        return payload, job

    def hand_over(self, payload: Tensor) -> None:
        """A CPU has no streams."""


class DiskTier:
    """Space in the file is used again, so it grows to one step's need and no further."""

    def __init__(self, route: Route, folder: Path | None, in_background: bool) -> None:
        self.route, self.extents = route, Extents()
        self._folder = folder
        self._workers = ThreadPoolExecutor(_THREADS, "elbowroom-offload", route.enter_thread) if in_background else None

    @cached_property
    def file(self) -> ScratchFile:
        return ScratchFile(self._folder or default_folder())

    def current_stream(self) -> None:
        return None

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        """As a tier of its own, it serves a CPU, which has no streams."""

    def store(self, payload: Tensor, streams: Collection[Any]) -> "_OnDisk":
        return _OnDisk(self, payload, streams)

    def start(self, job: Job, extents: list[Extent], tensor: Tensor) -> "_Transfer":
        file = self.file

        def run() -> OSError | None:
            try:
                job(file, extents)
            except OSError as error:  # not raised: its traceback would tie up the frames that wait for it
                return OSError(error.errno, error.strerror or str(error), str(file.folder))
            return None

        if self._workers is not None:
            return _Transfer(self._workers.submit(run), tensor)
        done: Future[OSError | None] = Future()
        done.set_result(run())
        return _Transfer(done, tensor)


class _Transfer:
    """Keeps a tensor alive for as long as a worker may touch its memory."""

    def __init__(self, future: Future[OSError | None], tensor: Tensor) -> None:
        self.future = future
        self._held = held = [tensor]
        self._is_dropped = dropped = [False]
        future.add_done_callback(lambda _: held.clear() if dropped[0] else None)

    def finish(self) -> Tensor:
        if error := self.future.result():
            raise OSError(*error.args, error.filename)
        return self._held.pop()

    def abandon(self) -> None:
        self._is_dropped[0] = True
        if self.future.cancel() or self.future.done():
            self._held.clear()


class _OnDisk:
    def __init__(self, tier: DiskTier, payload: Tensor, streams: Collection[Any]) -> None:
        self._tier, self._size, self._lead = tier, payload.numel(), tier.route.lead(payload)
        _ = tier.file  # so that a failure to open it comes before any space is taken
        self._extents = tier.extents.take(_whole_pages(self._lead + self._size)) or []
        self._write = tier.start(tier.route.writing(payload, streams), self._extents, payload)

    def finish(self) -> None:
        self._write.finish()

    def fetch(self) -> "_FromDisk":
        payload, job = self._tier.route.reading(self._size, self._lead)
        return _FromDisk(self._tier.start(job, self._extents, payload), self._tier.route)

    def discard(self) -> None:
        # The space is free once the write is over. A read that is still under way is one that no one wants.
        space, extents = self._tier.extents, self._extents
        self._write.abandon()
        self._write.future.add_done_callback(lambda _: space.give_back(extents))


class _FromDisk:
    def __init__(self, read: _Transfer, route: Route) -> None:
        self._read, self._route = read, route

    def finish(self) -> Tensor:
        payload = self._read.finish()
        self._route.hand_over(payload)
        return payload

    def abandon(self) -> None:
        self._read.abandon()


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE
