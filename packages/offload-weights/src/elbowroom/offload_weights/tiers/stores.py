"""Stores hold what has no file to stream from: weights that were in memory or change, gradients and optimizer state."""

import errno
import logging
import os
import shutil
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..files import StrPath, write_all
from ..layout import memory_of, to_host_contiguous
from .backing import HUGE_PAGE, Backing, MappedFile, anonymous_memory
from .buffer import Buffer, FileBuffer
from .place import available_host_memory, default_folder, is_ram_backed
from .source import ALIGNMENT, Run, Source

logger = logging.getLogger("elbowroom.offload_weights")

_WRITE_BYTES = 2**24  # This many bytes are copied to the host and written at a time.
_SLAB = 2**28
_HOST_SHARE = 0.85  # By default, a store takes at most this share of the free host memory.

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
        with self._writing():
            run, offset = self._take_slot(values.numel(), values.dtype, misalignment_of(values), is_streamed=True)
            self._file.seek(offset)
            for part in values.split(_WRITE_BYTES // values.itemsize):
                on_host = to_host_contiguous(part)
                write_all(self._file, memory_of(on_host))
        return Source([run], values.dtype)

    def allocate(self, numel: int, dtype: torch.dtype, misalignment: int = 0, is_streamed: bool = False) -> Buffer:
        """Reserve disk space for an array. `is_streamed` says that it will be read through its mapping."""
        with self._writing():
            run, offset = self._take_slot(numel, dtype, misalignment, is_streamed)
        return FileBuffer(run, self._file, offset, self)

    def check_room(self, size: int, contents: str) -> None:
        """Raise `OSError` unless the disk has `size` bytes free for `contents`."""
        folder = self._made_folder()
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(
                errno.ENOSPC,
                f"{contents} need {size / 2**30:.2f} GiB of disk, but {folder} has {free / 2**30:.2f} GiB free. Free "
                "some space, or set `offload_dir` to a larger disk",
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Lock and open the file, and name its folder in any error."""
        with self._lock:
            try:
                if self._process != os.getpid():  # A forked child must not write to its parent's file.
                    self._open()
                yield
            except OSError as error:
                folder = self._folder and str(self._folder)
                raise OSError(error.errno, f"Weights could not be stored: {error.strerror}", folder) from error

    def _take_slot(self, numel: int, dtype: torch.dtype, misalignment: int, is_streamed: bool) -> tuple[Run, int]:
        """Return a run in a free or new slot, and the run's offset in the file."""
        size, owner = -(-(misalignment + numel * dtype.itemsize) // ALIGNMENT) * ALIGNMENT, _SlotOwner()
        free = self._free[size]
        slab, slab_start, start = slot = free.pop() if free else self._append(size, is_streamed)
        weakref.finalize(owner, _free_slot, free, slot, _forks().count).atexit = False
        return Run(slab, start - slab_start + misalignment, numel, dtype, owner), start + misalignment

    def _append(self, size: int, is_streamed: bool) -> _Slot:
        """Grow the file by a slot of `size` bytes."""
        if self._slab is None or self._end + size > self._slab_start + self._slab.data.numel():
            self._slab = MappedFile(self._file.fileno(), None, self._length, max(size, _SLAB))
            self._slab_start = self._end = self._length
        missing = -(-(self._end + size - self._length) // HUGE_PAGE) * HUGE_PAGE
        if missing > 0 and not is_streamed and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), self._length, missing)
            self._length += missing
        # A file that grows by whole huge pages is cached in them. Those took a ninth of the time to map and drop.
        self._file.seek(self._length)
        while self._length < self._end + size:
            write_all(self._file, memoryview(bytes(HUGE_PAGE)))
            self._length += HUGE_PAGE
        self._end += size
        return self._slab, self._slab_start, self._end - size

    def _made_folder(self) -> Path:
        self._folder = self._folder or default_folder()
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    def _open(self) -> None:
        """Create this process's file, and warn if its folder is RAM-backed."""
        folder = self._made_folder()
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
        run = self._new_run(values.numel(), values.dtype, misalignment_of(values), self._pinned)
        run.backing.data[run.start : run.end].copy_(values.detach().view(torch.uint8))
        return Source([run], values.dtype)

    def copy_of(self, source: Source) -> Run:
        """Copy a source's elements to host memory, a chunk at a time."""
        run = self._new_run(source.numel, source.dtype, 0, self._pinned)
        source.copy_to(run.values())
        return run

    def allocate(self, numel: int, dtype: torch.dtype, misalignment: int = 0, is_streamed: bool = False) -> Buffer:
        """Reserve host memory for an array. It is pinned only if it `is_streamed` to the device."""
        run = self._new_run(numel, dtype, misalignment, self._pinned and is_streamed)
        run.backing.data.zero_()  # The system counts memory as taken only once it is written.
        return Buffer(run)

    def _new_run(self, numel: int, dtype: torch.dtype, misalignment: int, is_pinned: bool) -> Run:
        data = anonymous_memory(max(misalignment + numel * dtype.itemsize, 1))
        backing = Backing(data, is_pinned)
        if is_pinned:
            # The flag 1 is `cudaHostRegisterPortable`, which pins the memory for every GPU.
            if code := int(torch.cuda.cudart().cudaHostRegister(data.data_ptr(), data.nbytes, 1)):
                with suppress(RuntimeError):  # CUDA would report the error at the next launch, so this one takes it.
                    torch.ones(1, device="cuda")
                raise MemoryError(f"Host memory could not be pinned (CUDA error {code}). Set `offload_dir` to a disk.")
            weakref.finalize(backing, _unpin, data).atexit = False
        return Run(backing, misalignment, numel, dtype)


Store = DiskStore | MemoryStore


def store_below(device: torch.device, offload_dir: StrPath | None, size: int, contents: str) -> Store:
    """Choose where `size` bytes of `contents` go: host memory for a GPU, and disk for a CPU or a host that is short.

    An `offload_dir` always means that disk. Raises `OSError` if the disk has too little room.
    """
    if device.type == "cuda" and offload_dir is None:
        available = available_host_memory()
        if available is None or size <= available * _HOST_SHARE:
            return MemoryStore(pinned=True)
        logger.warning("%s need %.1f GiB, which host memory has no room for. They go to disk.", contents, size / 2**30)
    store = DiskStore(offload_dir)
    store.check_room(size, contents)
    return store


def misalignment_of(values: Tensor) -> int:
    """Return how many bytes past an aligned address a CPU tensor starts. A stored copy keeps that offset."""
    return values.data_ptr() % ALIGNMENT if values.is_cpu else 0


def _unpin(data: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(data.data_ptr())
