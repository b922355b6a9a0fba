"""Host memory for CPU offloading: returning freed memory to the system, and reusing the buffers that reads fill."""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

_CHECK_EVERY_BYTES = 2**25
_TOLERATED_BYTES, _TOLERATED_SHARE = 2**26, 0.5
_MAX_SPARE_BYTES = 2**26
_HUGE_PAGE = 2**21
_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo2(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS)


class HeapTrimmer:
    """Asks glibc to return freed memory to the system, so that offloading lowers RSS.

    glibc keeps freed memory, and the hole that an aligned tensor leaves is slightly too small for the next one. Without
    trimming, RSS grows as if nothing had been offloaded. Trimming causes page faults later, so it happens only when RSS
    is well above the peak of memory in use, which is usually at the end of backward.
    """

    def __init__(self) -> None:
        self._unchecked_bytes = self._peak_in_use = 0
        self._outside_heap: int | None = None  # This much of the RSS was outside the heap at the last trim.

    def add_moved_bytes(self, size: int) -> None:
        """Count bytes that were written or read. After enough of them, trim the heap if RSS is too high."""
        self._unchecked_bytes += size
        if self._unchecked_bytes < _CHECK_EVERY_BYTES or (glibc := _glibc()) is None:
            return
        heap = glibc.mallinfo2()
        self._unchecked_bytes, in_use = 0, heap.uordblks + heap.hblkhd
        self._peak_in_use = max(self._peak_in_use, in_use)
        needed = (self._outside_heap or 0) + self._peak_in_use
        if self._outside_heap is None or _resident_bytes() > needed + max(_TOLERATED_BYTES, needed * _TOLERATED_SHARE):
            glibc.malloc_trim(0)
            self._outside_heap = _resident_bytes() - in_use


class ReadBuffers:
    """A pool of page-aligned buffers outside the heap. A buffer returns to the pool when its last tensor is freed."""

    def __init__(self) -> None:
        self._spare: list[mmap.mmap] = []
        self._returned: deque[mmap.mmap] = deque()  # Finalizers append to this from any thread.

    def allocate(self, size: int) -> memoryview:
        """Return a buffer of at least `size` bytes, reusing a spare one of about that size if there is one."""
        self._spare += [self._returned.popleft() for _ in range(len(self._returned))]
        fitting = [memory for memory in self._spare if size <= len(memory) <= size * 1.25 + 2 * mmap.PAGESIZE]
        if fitting:
            self._spare.remove(memory := fitting[-1])
        else:
            memory = huge_page_buffer(size + mmap.PAGESIZE)
        while sum(map(len, self._spare)) > _MAX_SPARE_BYTES:
            del self._spare[0]
        view = memoryview(memory)  # The tensor's storage keeps this view alive.
        if len(memory) <= _MAX_SPARE_BYTES:
            weakref.finalize(view, self._returned.append, memory).atexit = False
        return view


def huge_page_buffer(size: int) -> mmap.mmap:
    """Map `size` bytes, in huge pages where they fit. On a virtual disk, I/O took a fifth of the time with these."""
    whole = size // _HUGE_PAGE * _HUGE_PAGE
    if not whole or not hasattr(mmap, "MADV_HUGEPAGE"):
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory = mmap.mmap(-1, whole + _HUGE_PAGE, mmap.MAP_PRIVATE)  # Linux aligns a mapping of whole huge pages.
    with contextlib.suppress(OSError):  # The kernel may not support huge pages.
        memory.resize(size)
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@cache
def _glibc() -> Any:
    """Return the C library if it is glibc with `mallinfo2`, or else None."""
    if not Path("/proc/self/statm").exists() or not hasattr(library := ctypes.CDLL(None), "mallinfo2"):
        return None
    library.mallinfo2.restype = _Mallinfo2
    return library


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
