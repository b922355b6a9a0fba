"""Stores hold the weights that have no file to stream from: those that were in memory, and those that were edited."""

import os
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..files import StrPath, write_all
from ..layout import memory_of, to_host_contiguous
from .backing import HUGE_PAGE, Backing, MappedFile, anonymous_memory
from .place import default_folder, is_ram_backed
from .source import ALIGNMENT, Run, Source

_WRITE_BYTES = 2**24  # This many bytes are copied to the host and written at a time.
_SLAB = 2**28

_Slot = tuple[MappedFile, int, int]  # A slot is a mapping, the mapping's file offset, and the slot's file offset.


class _SlotOwner:
    """A token that every run in a slot refers to. The slot is freed when the token is."""


class _ForkCounter:
    """Counts the forks of this process since the counter was made."""

    def __init__(self) -> None:
        self.count = 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._increment)

    def _increment(self) -> None:
        self.count += 1


_forks = cache(_ForkCounter)  # The one counter is made on first use, so that importing registers nothing.


def _free_slot(free: list[_Slot], slot: _Slot, forks_before: int) -> None:
    """Offer a slot for reuse, unless the process forked while it was in use, because the child may still read it."""
    if _forks().count == forks_before:
        free.append(slot)


class DiskStore:
    """A store in one unnamed file, which disappears with the process and which no other program can open by name."""

    def __init__(self, folder: StrPath | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._process: int | None = None
        self._lock = threading.Lock()
        self._slab: MappedFile | None = None  # New weights go into this mapping.
        self._slab_start = self._end = self._length = 0

    def put(self, values: Tensor) -> Source:
        """Copy a flat tensor to the file. Its slot is reused once nothing refers to the returned source."""
        misalignment, owner = _misalignment(values), _SlotOwner()
        size = -(-(misalignment + values.nbytes) // ALIGNMENT) * ALIGNMENT
        with self._lock:
            try:
                if self._process != os.getpid():  # A forked child must not write to its parent's file.
                    self._open()
                slab, slab_start, start = slot = self._free[size].pop() if self._free[size] else self._append(size)
                weakref.finalize(owner, _free_slot, self._free[size], slot, _forks().count).atexit = False
                self._file.seek(start + misalignment)
                for part in values.split(_WRITE_BYTES // values.itemsize):
                    on_host = to_host_contiguous(part)
                    write_all(self._file, memory_of(on_host))
            except OSError as error:
                folder = self._folder and str(self._folder)
                raise OSError(error.errno, f"Weights could not be stored: {error.strerror}", folder) from error
        return Source([Run(slab, start - slab_start + misalignment, values.numel(), values.dtype, owner)], values.dtype)

    def _append(self, size: int) -> _Slot:
        """Grow the file by a slot of `size` bytes."""
        if self._slab is None or self._end + size > self._slab_start + self._slab.data.numel():
            self._slab = MappedFile(self._file.fileno(), None, self._length, max(size, _SLAB))
            self._slab_start = self._end = self._length
        # A file that grows by whole huge pages is cached in them. Those took a ninth of the time to map and drop.
        self._file.seek(self._length)
        while self._length < self._end + size:
            write_all(self._file, memoryview(bytes(HUGE_PAGE)))
            self._length += HUGE_PAGE
        self._end += size
        return self._slab, self._slab_start, self._end - size

    def _open(self) -> None:
        """Create this process's file, and warn if its folder is RAM-backed."""
        folder = self._folder = self._folder or default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        if is_ram_backed(folder):
            message = f"{folder} is RAM-backed, so offloading to it saves no memory. Set `offload_dir` to a disk."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder, prefix="elbowroom-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._free: defaultdict[int, list[_Slot]] = defaultdict(list)  # The keys are slot sizes.
        self._slab, self._length = None, 0
        self._process = os.getpid()


class MemoryStore:
    """A store in host memory. It pins with `cudaHostRegister`, because PyTorch rounds sizes up to a power of two."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned

    def put(self, values: Tensor) -> Source:
        """Copy a flat tensor to host memory, which is freed once nothing refers to the returned source."""
        misalignment = _misalignment(values)
        data = anonymous_memory(max(misalignment + values.nbytes, 1))
        data[misalignment:][: values.nbytes].copy_(values.detach().view(torch.uint8))
        backing = Backing(data, self._pinned)
        if self._pinned:
            # The flag 1 is `cudaHostRegisterPortable`, which pins the memory for every GPU.
            if code := int(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), data.nbytes, 1)):
                raise MemoryError(f"Host memory could not be pinned (CUDA error {code}). Set `offload_dir` to a disk.")
            weakref.finalize(backing, _unpin, data).atexit = False
        return Source([Run(backing, misalignment, values.numel(), values.dtype)], values.dtype)


Store = DiskStore | MemoryStore


def _misalignment(values: Tensor) -> int:
    return values.data_ptr() % ALIGNMENT if values.is_cpu else 0


def _unpin(data: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())
