"""Flat arrays in a store that are rewritten in place: trainable weights, gradients and optimizer state."""

import errno
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from ..layout import memory_of, to_host_contiguous
from .source import Run

PIECE = 2**20  # This many elements are read, computed on and written at a time.
_BLOCK_BYTES = PIECE * torch.complex128.itemsize  # Only the part that is used takes memory.
_spare_blocks: list[mmap.mmap] = []


def pieces(numel: int) -> Iterator[tuple[int, int]]:
    """Cut `numel` elements into (first, stop) ranges of at most `PIECE`."""
    return ((first, min(first + PIECE, numel)) for first in range(0, numel, PIECE))


def piece_memory(numel: int, dtype: torch.dtype) -> Tensor:
    """Return memory for a piece, which is reused once it is freed. In glibc's heap, the holes added up to 600 MiB."""
    try:
        block = _spare_blocks.pop()
    except IndexError:
        block = mmap.mmap(-1, _BLOCK_BYTES, access=mmap.ACCESS_COPY)
    view = memoryview(block)  # The tensor's storage keeps this alive.
    weakref.finalize(view, _spare_blocks.append, block).atexit = False
    return torch.frombuffer(view, dtype=dtype, count=numel)


def release_piece_memory() -> None:
    """Give the memory of the pieces that are not in use back to the system."""
    _spare_blocks.clear()


class Buffer:
    """An array in host memory. Its values are undefined until they are written."""

    def __init__(self, run: Run) -> None:
        self.run, self.numel, self.dtype = run, run.numel, run.dtype

    def read(self, first: int, stop: int) -> Tensor:
        """Return a piece on the CPU. It may be a view, so whoever changes it must `write` it."""
        return self.run.part(first, stop).values()

    def write(self, first: int, values: Tensor) -> None:
        """Overwrite the elements from `first` on with the flat tensor `values`, cast to this buffer's dtype."""
        target = self.read(first, first + len(values))
        if not values.is_cpu or values.data_ptr() != target.data_ptr():
            target.copy_(values.detach())


class FileBuffer(Buffer):
    """An array at `offset` in a file. It is read and written by system calls, so its pages never count toward RSS."""

    def __init__(self, run: Run, file: IO[bytes], offset: int, store: object) -> None:
        super().__init__(run)
        self._file, self._offset, self._process = file, offset, os.getpid()
        self._store = store  # The store closes the file when it is freed.

    def read(self, first: int, stop: int) -> Tensor:
        values = piece_memory(stop - first, self.dtype)
        if os.preadv(self._file.fileno(), [memory_of(values)], self._position(first)) != values.nbytes:
            raise OSError(errno.EIO, "Offloaded values could not be read back")
        return values

    def write(self, first: int, values: Tensor) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("A forked process cannot change offloaded values, as it shares them with its parent.")
        on_host = to_host_contiguous(values).to(self.dtype)
        data, done = memory_of(on_host), 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:], self._position(first) + done)

    def _position(self, index: int) -> int:
        return self._offset + index * self.dtype.itemsize
