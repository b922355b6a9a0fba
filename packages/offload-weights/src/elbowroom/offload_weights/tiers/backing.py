"""Bytes that can be addressed from the host: plain memory, or a file that is mapped into it."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..files import StrPath, identity

HUGE_PAGE = 2**21  # a touch can map this much of a file around it
_PAGE_OUT = 21  # Linux 5.4
_POPULATE_READ = 22  # Linux 5.14


class Backing:
    """Memory, which is always at hand."""

    is_file = False

    def __init__(self, data: Tensor, is_pinned: bool = False) -> None:
        self.data, self.is_pinned = data, is_pinned  # flat bytes

    def check(self) -> None:
        """Raise if the bytes are no longer those that were given."""

    def load(self, start: int, end: int) -> None:
        """Bring these bytes into the process."""

    def drop(self, start: int, end: int) -> None:
        """Let them leave it. They come back if they are touched."""


class MappedFile(Backing):
    """Read-only, and counted as the process's memory only between `load` and `drop`.

    It needs no descriptor, and keeps the file that it was given even if that is removed or another takes its name.
    """

    is_file = True

    def __init__(self, descriptor: int, path: StrPath | None, start: int = 0, size: int | None = None) -> None:
        if os.name != "posix":
            raise OSError(errno.ENOTSUP, "Streaming from disk needs Linux or macOS")
        self._path = None if path is None else os.path.realpath(path)
        self._identity = identity(descriptor)
        self._size = max(self._identity[1] if size is None else size, 1)
        self._address = _libc().mmap(None, self._size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), f"It cannot be mapped: {os.strerror(ctypes.get_errno())}", self._path)
        if hasattr(mmap, "MADV_HUGEPAGE"):  # then it is read, cached and mapped in large units
            _libc().madvise(self._address, self._size, mmap.MADV_HUGEPAGE)
        memory = (ctypes.c_char * self._size).from_address(self._address)  # the tensor's storage holds it
        weakref.finalize(memory, _libc().munmap, self._address, self._size).atexit = False
        with torch.inference_mode(False):
            super().__init__(torch.frombuffer(memory, dtype=torch.uint8))

    def check(self) -> None:
        try:
            found = self._identity if self._path is None else identity(self._path)
        except OSError:
            return
        if found != self._identity and found[0] == self._identity[0]:
            raise RuntimeError(f"{self._path} was written to while a model streamed from it. Load the model again.")

    def load(self, start: int, end: int) -> None:
        start -= start % mmap.PAGESIZE
        if sys.platform == "linux" and not _libc().madvise(self._address + start, end - start, _POPULATE_READ):
            return
        if sys.platform == "linux" and ctypes.get_errno() == errno.EFAULT:  # a touch would end the process
            raise OSError(errno.EIO, "Streamed weights could not be read", self._path)
        _libc().madvise(self._address + start, end - start, mmap.MADV_WILLNEED)

    def drop(self, start: int, end: int) -> None:
        first = max(start - (self._address + start) % HUGE_PAGE, 0)
        last = min(end + -(self._address + end) % HUGE_PAGE, self._size)
        _libc().madvise(self._address + first, last - first, mmap.MADV_DONTNEED)


def page_out(tensor: Tensor) -> None:
    """Pages of a file leave the process. The tensor's values stay as they are, whatever memory it is in."""
    if sys.platform == "linux":
        lead = tensor.data_ptr() % mmap.PAGESIZE
        _libc().madvise(tensor.data_ptr() - lead, lead + tensor.nbytes, _PAGE_OUT)


def release_freed_memory() -> None:
    """glibc keeps the memory of freed tensors until it is asked."""
    if os.name == "posix" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@cache
def _libc() -> Any:
    library, address, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes, library.mmap.restype = (address, size, number, number, number, ctypes.c_int64), address
    library.madvise.argtypes, library.munmap.argtypes = (address, size, number), (address, size)
    return library
