"""The tier for a CPU. Threads prefetch files into the page cache, and the calling thread uses the bytes from there.

Weights that need no cast are used in place in the mapped file. The others are cast into a reusable buffer.
"""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise

from torch import Tensor

from .arena import SLOT_ALIGNMENT, Arena
from .backing import HUGE_PAGE, Backing, MappedFile, anonymous_memory
from .source import Run, Source

if sys.platform != "win32":
    import resource

_THREADS = 2  # The kernel reads ahead for each thread, so more threads were no faster.
_PREFETCH_BYTES = 2**26  # Prefetched bytes stay in the page cache, and do not count toward RSS.
_COLD_OPERATIONS = 64  # Prefetching continues for this many operations after the last major page fault.


class CpuTier:
    """Loads weights for a CPU. With `in_place` false, every weight is copied into the buffer."""

    def __init__(self, capacity: int, in_place: bool) -> None:
        self._capacity = capacity + 2 * SLOT_ALIGNMENT  # A weight and its bias may both be misaligned.
        self.arena, self.in_place = Arena(self._capacity), in_place
        self._workers = ThreadPoolExecutor(_THREADS, "elbowroom-weights")
        self._released: tuple[Backing, int, int] | None = None  # This released range may still be paged in.
        self._in_use = 0  # This many bytes of mapped files are in use.
        self._faults, self._cold_operations = _major_faults(), _COLD_OPERATIONS

    @cached_property
    def buffer(self) -> Tensor:
        """The buffer for weights that are copied or cast."""
        return anonymous_memory(self._capacity)

    def prefetch_bytes(self, free: int) -> int:
        """Prefetch only while reads reach the disk, because a thread that wakes takes a core from the model."""
        faults, self._faults = self._faults, _major_faults()
        self._cold_operations = _COLD_OPERATIONS if faults != self._faults else self._cold_operations - 1
        return max(free, _PREFETCH_BYTES) if self._cold_operations > 0 else 0

    def start(self, source: Source, first: int, stop: int) -> "_CpuLoad":
        chunks = source.chunks_in(first, stop) if self._cold_operations > 0 else ()
        reads = [self._workers.submit(_read_ahead, chunk) for chunk in chunks if type(chunk.backing) is MappedFile]
        return _CpuLoad(self, source, first, stop, reads)

    def map(self, run: Run) -> None:
        """Page in a run for use in place. Released pages are dropped first if their space is needed."""
        backing, start, end = self._released or (None, 0, 0)
        extent = max(end, run.end) - min(start, run.start) + (2 + _THREADS) * HUGE_PAGE
        if backing is not run.backing or extent + self._in_use > self._capacity:
            self.drop_released()
        run.backing.check()
        run.backing.load(run.start, run.end)
        self._in_use += run.end - run.start

    def unmap(self, run: Run) -> None:
        """Release a run. Its pages are dropped later with its neighbours', because a drop interrupts every core."""
        self._in_use -= run.end - run.start
        if self._released is not None and self._released[0] is not run.backing:
            self.drop_released()
        _, start, end = self._released or (None, run.start, run.end)
        self._released = run.backing, min(start, run.start), max(end, run.end)

    def drop_released(self) -> None:
        """Remove the pages of released runs from the process's RSS."""
        if self._released is not None:
            (backing, start, end), self._released = self._released, None
            backing.drop(start, end)

    def close(self) -> None:
        self.drop_released()
        self._workers.shutdown(cancel_futures=True)


class _CpuLoad:
    """A `Load` for a CPU. It is mapped or copied when `finish` is first called."""

    def __init__(self, tier: CpuTier, source: Source, first: int, stop: int, reads: list[Future[None]]) -> None:
        self._tier, self._source, self._first, self._stop, self._reads = tier, source, first, stop, reads
        self._values: Tensor | None = None
        self._mapped: Run | None = None
        self._slot: int | None = None

    def finish(self) -> Tensor:
        if self._values is None:
            for read in self._reads:
                read.exception()  # This only waits. If the read failed, the next line raises again.
            self._values = self._map() if self._tier.in_place and self._source.is_usable_in_place else self._copy()
        return self._values

    def release(self) -> None:
        for read in self._reads:
            read.cancel()
        if self._mapped is not None:
            self._tier.unmap(self._mapped)
        if self._slot is not None:
            self._tier.arena.free(self._slot)

    def _map(self) -> Tensor:
        source, is_whole = self._source, self._stop - self._first == self._source.numel
        run = source.runs[0] if is_whole else source.runs[0].part(self._first, self._stop)
        self._tier.map(run)
        self._mapped = run
        return source.in_place if is_whole else run.values()

    def _copy(self) -> Tensor:
        """Copy the elements into the tier's buffer, or into new memory if the buffer has no space."""
        self._tier.drop_released()
        dtype, misalignment = self._source.dtype, self._source.misalignment
        size = (self._stop - self._first) * dtype.itemsize
        if self._slot is None:
            self._slot = self._tier.arena.allocate(misalignment + size)
        if self._slot is None:
            return self._source.read("cpu", self._first, self._stop)
        return self._source.copy_to(self._tier.buffer[self._slot + misalignment :][:size].view(dtype), self._first)


def _read_ahead(chunk: Run) -> None:
    """Read a chunk of a file into the page cache."""
    edges = [chunk.start, *range(chunk.start - chunk.start % HUGE_PAGE + HUGE_PAGE, chunk.end, HUGE_PAGE), chunk.end]
    for start, end in pairwise(edges):  # Small steps keep RSS low.
        chunk.backing.load(start, end)
        chunk.backing.drop(start, end)


def _major_faults() -> int:
    return 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_majflt
