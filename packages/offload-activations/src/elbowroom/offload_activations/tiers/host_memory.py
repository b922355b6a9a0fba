"""Making the memory of a CPU tensor that has left really leave the process, and not take fresh pages to come back."""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

_LOOK_EVERY = 2**25  # bytes that move
_TOLERATED_BYTES, _TOLERATED_SHARE = 2**26, 0.5
_MOST_SPARE = 2**26  # bytes of buffers that wait to be used again
_HUGE_PAGE = 2**21


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    )


class HeapTrimmer:
    """glibc keeps what is freed, and the hole that an aligned tensor leaves is just too small for the next one. So
    RSS would grow as if nothing had left. Trimming costs page faults later, so it waits until RSS is well past the
    most that has been in use at once, which is usually at the end of backward.
    """

    def __init__(self) -> None:
        self._unseen = self._most_in_use = 0
        self._outside_heap: int | None = None  # resident bytes, as of the last trim

    def note_moved(self, size: int) -> None:
        self._unseen += size
        if self._unseen < _LOOK_EVERY or (glibc := _glibc()) is None:
            return
        figures = glibc.mallinfo2()
        self._unseen, in_use = 0, figures.uordblks + figures.hblkhd
        self._most_in_use = max(self._most_in_use, in_use)
        needed = (self._outside_heap or 0) + self._most_in_use
        if self._outside_heap is None or _resident_bytes() > needed + max(_TOLERATED_BYTES, needed * _TOLERATED_SHARE):
            glibc.malloc_trim(0)
            self._outside_heap = _resident_bytes() - in_use


class ReadBuffers:
    """Page-aligned memory outside the heap. It returns here when the last tensor in it is gone."""

    def __init__(self) -> None:
        self._spare: list[mmap.mmap] = []
        self._returned: deque[mmap.mmap] = deque()  # from finalizers, in any thread

    def take(self, size: int) -> memoryview:
        self._spare += [self._returned.popleft() for _ in range(len(self._returned))]
        fitting = [memory for memory in self._spare if size <= len(memory) <= size * 1.25 + 2 * mmap.PAGESIZE]
        if fitting:
            self._spare.remove(memory := fitting[-1])
        else:
            memory = huge_page_buffer(size + mmap.PAGESIZE)
        while sum(map(len, self._spare)) > _MOST_SPARE:
            del self._spare[0]
        view = memoryview(memory)  # the tensor's storage holds it
        if len(memory) <= _MOST_SPARE:
            weakref.finalize(view, self._returned.append, memory).atexit = False
        return view


def huge_page_buffer(size: int) -> mmap.mmap:
    """In huge pages, as far as it fills them. A virtual disk took a fifth of the time for these that it took for
    scattered small ones.
    """
    whole = size // _HUGE_PAGE * _HUGE_PAGE
    if not whole or not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory = mmap.mmap(-1, whole + _HUGE_PAGE, mmap.MAP_PRIVATE)  # Linux aligns a mapping of such a length
    with contextlib.suppress(OSError):  # a kernel without them
        memory.resize(size)
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@cache
def _glibc() -> Any:
    if not Path("/proc/self/statm").exists() or not hasattr(library := ctypes.CDLL(None), "mallinfo2"):
        return None
    library.mallinfo2.restype = _HeapFigures
    return library


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
