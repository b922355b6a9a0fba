"""Where weights that were in memory go, and those that have been edited."""

import mmap
import os
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..files import StrPath, write_all
from ..layout import in_c_order, memory_of
from .backing import HUGE_PAGE, Backing, MappedFile
from .place import default_folder, is_ram_backed
from .source import ALIGNMENT, Run, Source

_WRITE = 2**24  # bytes that pass through the host at once
_SLAB = 2**28

_Place = tuple[MappedFile, int, int]  # a mapping, its start in the file, and a start in the file


class Store(Protocol):
    def put(self, values: Tensor) -> Source:
        """A copy of a flat tensor. Its space is free again once nothing refers to it."""


class _Space:
    """Free again once no run refers to it."""


class _Forks:
    """Counts this process's forks, from the first store on."""

    def __init__(self) -> None:
        self.count, self._is_watching = 0, False

    def watch(self) -> None:
        if not self._is_watching and hasattr(os, "register_at_fork"):
            self._is_watching = True
            os.register_at_fork(before=self._note)

    def _note(self) -> None:
        self.count += 1


_forks = _Forks()


def _give_back(free: list[_Place], place: _Place, forks_before: int) -> None:
    """A fork that was made while the place was in use may still read it, so it is never written to again."""
    if _forks.count == forks_before:
        free.append(place)


class DiskStore:
    """One file with no name. So nothing outlives the process, and no one else can write to it."""

    def __init__(self, folder: StrPath | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._process: int | None = None
        self._lock = threading.Lock()
        self._slab: MappedFile | None = None  # the mapping that new weights go into
        self._slab_start = self._end = self._length = 0

    def put(self, values: Tensor) -> Source:
        lead, space = _lead(values), _Space()
        size = -(-(lead + values.nbytes) // ALIGNMENT) * ALIGNMENT
        with self._lock:
            try:
                if self._process != os.getpid():  # a fork must not write to its parent's file
                    self._open()
                slab, slab_start, start = place = self._free[size].pop() if self._free[size] else self._append(size)
                weakref.finalize(space, _give_back, self._free[size], place, _forks.count).atexit = False
                self._file.seek(start + lead)
                for part in values.split(_WRITE // values.itemsize):
                    on_host = in_c_order(part)
                    write_all(self._file, memory_of(on_host))
            except OSError as error:
                where = self._folder and str(self._folder)
                raise OSError(error.errno, f"Weights could not be stored: {error.strerror}", where) from error
        return Source([Run(slab, start - slab_start + lead, values.numel(), values.dtype, space)], values.dtype)

    def _append(self, size: int) -> _Place:
        if self._slab is None or self._end + size > self._slab_start + self._slab.data.numel():
            self._slab = MappedFile(self._file.fileno(), None, self._length, max(size, _SLAB))
            self._slab_start = self._end = self._length
        # Grown by whole huge pages, the file is cached in such. They took a ninth of the time to map and drop.
        self._file.seek(self._length)
        while self._length < self._end + size:
            write_all(self._file, memoryview(bytes(HUGE_PAGE)))
            self._length += HUGE_PAGE
        self._end += size
        return self._slab, self._slab_start, self._end - size

    def _open(self) -> None:
        folder = self._folder = self._folder or default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        if is_ram_backed(folder):
            message = f"{folder} is RAM-backed, so offloading to it saves no memory. Set `offload_dir` to a disk."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder, prefix="elbowroom-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._free: defaultdict[int, list[_Place]] = defaultdict(list)  # by size
        self._slab, self._length = None, 0
        _forks.watch()
        self._process = os.getpid()


class MemoryStore:
    """Host memory, which is pinned where it lies. PyTorch's own pinned memory rounds sizes up to a power of two."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned

    def put(self, values: Tensor) -> Source:
        lead = _lead(values)
        memory = mmap.mmap(-1, max(lead + values.nbytes, 1), access=mmap.ACCESS_COPY)
        with torch.inference_mode(False):
            data = torch.frombuffer(memory, dtype=torch.uint8)
            data[lead:][: values.nbytes].copy_(values.detach().view(torch.uint8))
        backing = Backing(data, self._pinned)
        if self._pinned:
            if code := int(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), data.nbytes, 1)):  # for every GPU
                raise MemoryError(f"Host memory could not be pinned (CUDA error {code}). Set `offload_dir` to a disk.")
            weakref.finalize(backing, _unpin, data).atexit = False
        return Source([Run(backing, lead, values.numel(), values.dtype)], values.dtype)


def _lead(values: Tensor) -> int:
    return values.data_ptr() % ALIGNMENT if values.is_cpu else 0


def _unpin(data: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())
