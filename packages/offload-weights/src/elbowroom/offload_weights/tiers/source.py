"""A weight's values, wherever they lie. A source never changes, so anything that was fetched from it stays right."""

import bisect
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backing import Backing

ALIGNMENT = 64
CHUNK = 2**22  # bytes of a file that a copy has mapped at once


class Run(NamedTuple):
    backing: Backing
    start: int  # in bytes
    numel: int
    dtype: torch.dtype  # as stored
    owner: Any = None  # holds the space

    @property
    def end(self) -> int:
        return self.start + self.numel * self.dtype.itemsize

    def part(self, first: int, last: int) -> "Run":
        return Run(self.backing, self.start + first * self.dtype.itemsize, last - first, self.dtype, self.owner)

    def values(self) -> Tensor:
        data = self.backing.data[self.start : self.end]
        return (data.clone() if self.start % self.dtype.itemsize else data).view(self.dtype)


class Source:
    """Flat elements, in runs that follow each other. They are cast to `dtype` as they are read."""

    def __init__(self, runs: Iterable[Run], dtype: torch.dtype) -> None:
        self.runs, self.dtype = [run for run in runs if run.numel], dtype
        self._firsts = [0, *accumulate(run.numel for run in self.runs)]
        self.numel = self._firsts[-1]
        self.is_cast = any(run.dtype != dtype for run in self.runs)
        self.is_usable_in_place = len(self.runs) == 1 and not self.is_cast and not self.runs[0].start % dtype.itemsize
        # Bytes past an aligned address. A copy on the host keeps them: a BLAS sums in an order that depends on it.
        self.lead = self.runs[0].start % ALIGNMENT if self.is_usable_in_place else 0

    @cached_property
    def in_place(self) -> Tensor:
        """If it is usable so."""
        return self.runs[0].values()

    def runs_in(self, first: int, last: int) -> Iterator[Run]:
        for index in range(bisect.bisect_right(self._firsts, first) - 1, bisect.bisect_left(self._firsts, last)):
            run, own_first = self.runs[index], self._firsts[index]
            yield run.part(max(first - own_first, 0), min(last - own_first, run.numel))

    def chunks_in(self, first: int, last: int) -> Iterator[Run]:
        for run in self.runs_in(first, last):
            step = CHUNK // run.dtype.itemsize
            yield from (run.part(start, min(start + step, run.numel)) for start in range(0, run.numel, step))

    def copy_to(self, target: Tensor, first: int = 0) -> Tensor:
        """Fill a flat tensor with the elements from `first` on."""
        done = 0
        with torch.inference_mode():  # in which a tensor of either kind may be written to
            for chunk in self.chunks_in(first, first + target.numel()):
                chunk.backing.check()
                chunk.backing.load(chunk.start, chunk.end)
                part = target[done : done + chunk.numel]
                if chunk.dtype == self.dtype:  # as bytes, since some dtypes have no copy of their own
                    part.view(torch.uint8).copy_(chunk.backing.data[chunk.start : chunk.end])
                else:
                    part.copy_(chunk.values())
                chunk.backing.drop(chunk.start, chunk.end)
                done += chunk.numel
        return target

    def read(self, device: torch.device | str, first: int = 0, last: int | None = None) -> Tensor:
        """Into memory of its own."""
        count = (self.numel if last is None else last) - first
        lead = self.lead // self.dtype.itemsize if torch.device(device).type == "cpu" else 0
        return self.copy_to(torch.empty(lead + count, dtype=self.dtype, device=device)[lead:], first)

    def rows(self, width: int, wanted: Tensor) -> Tensor:
        """Of a source in one run: these rows, which are sorted, on the host. Only their own pages are read."""
        (run,), step = self.runs, max(CHUNK // (width * self.runs[0].dtype.itemsize), 1)
        run.backing.check()
        found = torch.empty(len(wanted), width, dtype=self.dtype, device="cpu")
        blocks, counts = (wanted // step).unique_consecutive(return_counts=True)
        for block, own, target in zip(
            blocks.tolist(), wanted.split(counts.tolist()), found.split(counts.tolist()), strict=True
        ):
            part = run.part(block * step * width, min((block + 1) * step * width, run.numel))
            data = run.backing.data[part.start : part.end].view(-1, width * run.dtype.itemsize)
            target.copy_(data.index_select(0, own - block * step).view(run.dtype))
            run.backing.drop(part.start, part.end)
        return found
