"""To a CPU. Threads read ahead into the page cache, and the caller takes the bytes from there.

Bytes that need no cast are used where they lie. The rest are cast into a buffer, on all of the caller's threads.
"""

import mmap
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from .arena import PLACE_ALIGNMENT, Arena
from .backing import HUGE_PAGE, Backing
from .source import Run, Source

if sys.platform != "win32":
    import resource

_THREADS = 2  # the kernel reads ahead of each, so more did not raise the rate
_AHEAD = 2**26  # bytes. They wait in the page cache, and take no room in the process
_COLD_FOR = 64  # operations after the last sign of a read from disk


class CpuTier:
    def __init__(self, room: int, in_place: bool) -> None:
        self._room = room + 2 * PLACE_ALIGNMENT  # for the leads of a weight and its bias
        self.arena, self.in_place = Arena(self._room), in_place
        self._workers = ThreadPoolExecutor(_THREADS, "elbowroom-weights")
        self._spent: tuple[Backing, int, int] | None = None  # a span that may still be mapped
        self._in_use = 0  # mapped bytes
        self._faults, self._cold_for = _major_faults(), _COLD_FOR

    @cached_property
    def buffer(self) -> Tensor:
        """Outside the heap, so that it leaves the process with the tier."""
        memory = mmap.mmap(-1, self._room, access=mmap.ACCESS_COPY)
        with torch.inference_mode(False):
            return torch.frombuffer(memory, dtype=torch.uint8)

    def room_ahead(self, free: int) -> int:
        """None while the page cache has everything, as a thread that wakes takes a core from the model."""
        faults, self._faults = self._faults, _major_faults()
        self._cold_for = _COLD_FOR if faults != self._faults else self._cold_for - 1
        return max(free, _AHEAD) if self._cold_for > 0 else 0

    def start(self, source: Source, first: int, last: int) -> "_CpuLoad":
        chunks = source.chunks_in(first, last) if self._cold_for > 0 else ()
        reads = [self._workers.submit(_read_ahead, chunk) for chunk in chunks if chunk.backing.is_file]
        return _CpuLoad(self, source, first, last, reads)

    def map(self, run: Run) -> None:
        backing, start, end = self._spent or (None, 0, 0)
        reach = max(end, run.end) - min(start, run.start) + (2 + _THREADS) * HUGE_PAGE
        if backing is not run.backing or reach + self._in_use > self._room:
            self.drop_spent()
        run.backing.check()
        run.backing.load(run.start, run.end)
        self._in_use += run.end - run.start

    def unmap(self, run: Run) -> None:
        """Along with its neighbours, once the room is needed. Each drop interrupts every core."""
        self._in_use -= run.end - run.start
        if self._spent is not None and self._spent[0] is not run.backing:
            self.drop_spent()
        _, start, end = self._spent or (None, run.start, run.end)
        self._spent = run.backing, min(start, run.start), max(end, run.end)

    def drop_spent(self) -> None:
        if self._spent is not None:
            (backing, start, end), self._spent = self._spent, None
            backing.drop(start, end)

    def close(self) -> None:
        self.drop_spent()
        self._workers.shutdown(cancel_futures=True)


class _CpuLoad:
    def __init__(self, tier: CpuTier, source: Source, first: int, last: int, reads: list[Future[None]]) -> None:
        self._tier, self._source, self._first, self._last, self._reads = tier, source, first, last, reads
        self._values: Tensor | None = None
        self._mapped: Run | None = None
        self._place: int | None = None

    def finish(self) -> Tensor:
        if self._values is None:
            for read in self._reads:
                read.exception()  # a failure comes again below
            self._values = self._map() if self._tier.in_place and self._source.is_usable_in_place else self._copy()
        return self._values

    def release(self) -> None:
        for read in self._reads:
            read.cancel()
        if self._mapped is not None:
            self._tier.unmap(self._mapped)
        if self._place is not None:
            self._tier.arena.give_back(self._place)

    def _map(self) -> Tensor:
        source, is_whole = self._source, self._last - self._first == self._source.numel
        run = source.runs[0] if is_whole else source.runs[0].part(self._first, self._last)
        self._tier.map(run)
        self._mapped = run
        return source.in_place if is_whole else run.values()

    def _copy(self) -> Tensor:
        self._tier.drop_spent()
        dtype, lead = self._source.dtype, self._source.lead
        size = (self._last - self._first) * dtype.itemsize
        if self._place is None:
            self._place = self._tier.arena.take(lead + size)
        if self._place is None:
            return self._source.read("cpu", self._first, self._last)
        return self._source.copy_to(self._tier.buffer[self._place + lead :][:size].view(dtype), self._first)


def _read_ahead(chunk: Run) -> None:
    edges = [chunk.start, *range(chunk.start - chunk.start % HUGE_PAGE + HUGE_PAGE, chunk.end, HUGE_PAGE), chunk.end]
    for start, end in pairwise(edges):  # so that little is mapped at once
        chunk.backing.load(start, end)
        chunk.backing.drop(start, end)


def _major_faults() -> int:
    return 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_majflt
