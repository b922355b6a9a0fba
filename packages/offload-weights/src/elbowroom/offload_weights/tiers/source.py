"""A weight's stored values. A `Source` is immutable, so anything that was loaded from it stays valid."""

import bisect
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backing import Backing

ALIGNMENT = 64
CHUNK = 2**22  # A copy pages in this many bytes of a file at a time.


class Run(NamedTuple):
    """A contiguous sequence of elements in a `Backing`."""

    backing: Backing
    start: int  # This offset is in bytes.
    numel: int
    dtype: torch.dtype  # This is the stored dtype.
    owner: Any = None  # The store reuses the space once this object is freed.

    @property
    def end(self) -> int:
        return self.start + self.numel * self.dtype.itemsize

    def part(self, first: int, stop: int) -> "Run":
        """Return the run of elements `first:stop`."""
        return Run(self.backing, self.start + first * self.dtype.itemsize, stop - first, self.dtype, self.owner)

    def values(self) -> Tensor:
        """Return the elements as a flat tensor. It is a view of the backing, or a copy if they are misaligned."""
        data = self.backing.data[self.start : self.end]
        return (data.clone() if self.start % self.dtype.itemsize else data).view(self.dtype)


class Source:
    """A weight's flat elements, as a concatenation of runs. They are cast to `dtype` as they are read."""

    def __init__(self, runs: Iterable[Run], dtype: torch.dtype) -> None:
        self.runs, self.dtype = [run for run in runs if run.numel], dtype
        self._firsts = [0, *accumulate(run.numel for run in self.runs)]
        self.numel = self._firsts[-1]
        self.is_cast = any(run.dtype != dtype for run in self.runs)
        self.is_usable_in_place = len(self.runs) == 1 and not self.is_cast and not self.runs[0].start % dtype.itemsize
        # A copy on the host keeps the offset from an aligned address, because BLAS summation order depends on it.
        self.misalignment = self.runs[0].start % ALIGNMENT if self.is_usable_in_place else 0

    @cached_property
    def in_place(self) -> Tensor:
        """A view of all elements in their backing. It is valid only if `is_usable_in_place` is true."""
        return self.runs[0].values()

    def runs_in(self, first: int, stop: int) -> Iterator[Run]:
        """Yield the runs that make up elements `first:stop`."""
        for index in range(bisect.bisect_right(self._firsts, first) - 1, bisect.bisect_left(self._firsts, stop)):
            run, run_first = self.runs[index], self._firsts[index]
            yield run.part(max(first - run_first, 0), min(stop - run_first, run.numel))

    def stored_bytes(self, first: int, stop: int) -> int:
        """Return the size of elements `first:stop` in their stored dtypes."""
        if not self.is_cast:
            return (stop - first) * self.dtype.itemsize
        return sum(run.end - run.start for run in self.runs_in(first, stop))

    def narrowest(self) -> "Source":
        """Return the same elements in their stored dtype if they have one that is narrower, and otherwise `self`."""
        dtype, *others = {run.dtype for run in self.runs} or [self.dtype]
        return self if others or dtype.itemsize >= self.dtype.itemsize else Source(self.runs, dtype)

    def chunks_in(self, first: int, stop: int) -> Iterator[Run]:
        """Yield elements `first:stop` as runs of at most `CHUNK` bytes."""
        for run in self.runs_in(first, stop):
            step = CHUNK // run.dtype.itemsize
            yield from (run.part(start, min(start + step, run.numel)) for start in range(0, run.numel, step))

    def copy_to(self, target: Tensor, first: int = 0) -> Tensor:
        """Fill the flat tensor `target` with the elements from `first` on, and return it."""
        done = 0
        with torch.inference_mode():  # This mode can write to both normal and inference tensors.
            for chunk in self.chunks_in(first, first + target.numel()):
                chunk.backing.check()
                chunk.backing.load(chunk.start, chunk.end)
                part = target[done : done + chunk.numel]
                if chunk.dtype == self.dtype:  # Some dtypes have no copy kernel, so bytes are copied.
                    part.view(torch.uint8).copy_(chunk.backing.data[chunk.start : chunk.end])
                else:
                    part.copy_(chunk.values())
                chunk.backing.drop(chunk.start, chunk.end)
                done += chunk.numel
        return target

    def read(self, device: torch.device | str, first: int = 0, stop: int | None = None) -> Tensor:
        """Return elements `first:stop` as a new flat tensor on `device`."""
        count = (self.numel if stop is None else stop) - first
        misalignment = self.misalignment // self.dtype.itemsize if torch.device(device).type == "cpu" else 0
        return self.copy_to(torch.empty(misalignment + count, dtype=self.dtype, device=device)[misalignment:], first)

    def rows(self, width: int, indices: Tensor) -> Tensor:
        """Read the rows at the sorted `indices` of a single-run source, touching only their pages.

        The result is a CPU tensor of shape `(len(indices), width)`.
        """
        (run,), step = self.runs, max(CHUNK // (width * self.runs[0].dtype.itemsize), 1)
        run.backing.check()
        rows = torch.empty(len(indices), width, dtype=self.dtype, device="cpu")
        blocks, counts = (indices // step).unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        for block, block_indices, target in zip(blocks.tolist(), indices.split(sizes), rows.split(sizes), strict=True):
            part = run.part(block * step * width, min((block + 1) * step * width, run.numel))
            data = run.backing.data[part.start : part.end].view(-1, width * run.dtype.itemsize)
            target.copy_(data.index_select(0, block_indices - block * step).view(run.dtype))
            run.backing.drop(part.start, part.end)
        return rows
