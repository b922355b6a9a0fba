"""Bytes that the host can address: plain memory, or a memory-mapped file."""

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

from ..files import StrPath, file_identity

HUGE_PAGE = 2**21  # One page fault can map this much of a file.
_PAGE_OUT = 21  # `MADV_PAGEOUT` needs Linux 5.4.
_POPULATE_READ = 22  # `MADV_POPULATE_READ` needs Linux 5.14.


class Backing:
    """Host memory that holds weights, as the flat uint8 tensor `data`. Plain memory needs no loading."""

    def __init__(self, data: Tensor, is_pinned: bool = False) -> None:
        self.data, self.is_pinned = data, is_pinned

    def check(self) -> None:
        """Raise if the bytes have changed since this object was made."""

    def load(self, start: int, end: int) -> None:
        """Page this byte range into the process."""

    def drop(self, start: int, end: int) -> None:
        """Remove this byte range from the process's RSS. It is paged in again if it is read."""


class MappedFile(Backing):
    """A read-only mapping of a file. A range counts toward RSS only between `load` and `drop`.

    The mapping holds no descriptor, and keeps the original file even if its path is deleted or replaced.
    """

    def __init__(self, descriptor: int, path: StrPath | None, start: int = 0, size: int | None = None) -> None:
        if os.name != "posix":
            raise OSError(errno.ENOTSUP, "Streaming from disk needs Linux or macOS")
        self._path = None if path is None else os.path.realpath(path)
        self._identity = file_identity(descriptor)
        self._size = max(self._identity[1] if size is None else size, 1)
        self._address = _libc().mmap(None, self._size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
        if self._address == ctypes.c_void_p(-1).value:
            raise OSError(
                ctypes.get_errno(), f"The file cannot be mapped: {os.strerror(ctypes.get_errno())}", self._path
            )
        if hasattr(mmap, "MADV_HUGEPAGE"):  # The file is then read, cached and mapped in large units.
            _libc().madvise(self._address, self._size, mmap.MADV_HUGEPAGE)
        memory = (ctypes.c_char * self._size).from_address(self._address)  # The tensor's storage keeps this alive.
        weakref.finalize(memory, _libc().munmap, self._address, self._size).atexit = False
        with torch.inference_mode(False):
            super().__init__(torch.frombuffer(memory, dtype=torch.uint8))

    def check(self) -> None:
        try:
            identity = self._identity if self._path is None else file_identity(self._path)
        except OSError:
            return
        if identity != self._identity and identity[0] == self._identity[0]:
            raise RuntimeError(f"{self._path} was written to while a model streamed from it. Load the model again.")

    def load(self, start: int, end: int) -> None:
        start -= start % mmap.PAGESIZE
        if sys.platform == "linux" and not _libc().madvise(self._address + start, end - start, _POPULATE_READ):
            return
        if sys.platform == "linux" and ctypes.get_errno() == errno.EFAULT:  # Reading these pages would raise SIGBUS.
            raise OSError(errno.EIO, "Streamed weights could not be read", self._path)
        _libc().madvise(self._address + start, end - start, mmap.MADV_WILLNEED)

    def drop(self, start: int, end: int) -> None:
        first = max(start - (self._address + start) % HUGE_PAGE, 0)
        last = min(end + -(self._address + end) % HUGE_PAGE, self._size)
        _libc().madvise(self._address + first, last - first, mmap.MADV_DONTNEED)


def anonymous_memory(size: int) -> Tensor:
    """Allocate a uint8 tensor outside the heap, so that freeing it returns its memory to the system."""
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)


def page_out(tensor: Tensor) -> None:
    """Ask Linux to remove a tensor's pages from the process's RSS. The tensor's values do not change."""
    if sys.platform == "linux":
        page_offset = tensor.data_ptr() % mmap.PAGESIZE
        _libc().madvise(tensor.data_ptr() - page_offset, page_offset + tensor.nbytes, _PAGE_OUT)


def release_freed_memory() -> None:
    """Ask glibc to return the memory of freed tensors to the system."""
    if os.name == "posix" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@cache
def _libc() -> Any:
    library, address, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes, library.mmap.restype = (address, size, number, number, number, ctypes.c_int64), address
    library.madvise.argtypes, library.munmap.argtypes = (address, size, number), (address, size)
    return library
