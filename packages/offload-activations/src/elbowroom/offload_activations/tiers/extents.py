"""Handing out parts of a file or of a pool. A request may be met in several pieces, so no gap is wasted."""

from collections import deque
from collections.abc import Iterable

Extent = tuple[int, int]  # start, length


class Extents:
    """One thread at a time takes. Any thread gives back, with no lock, as finalizers must."""

    def __init__(self) -> None:
        self.end = 0  # of all that was ever handed out
        self._free: list[Extent] = []
        self._returned: deque[Extent] = deque()

    def take(self, size: int, capacity: float = float("inf")) -> list[Extent] | None:
        """The lowest free space. None if `end` would have to pass `capacity`."""
        self._merge_returned()
        if self.end + max(size - sum(length for _, length in self._free), 0) > capacity:
            return None
        taken = []
        while size:
            if not self._free:
                self._free.append((self.end, size))
                self.end += size
            start, length = self._free.pop(0)
            if length > size:
                self._free.insert(0, (start + size, length - size))
            taken.append((start, min(length, size)))
            size -= taken[-1][1]
        return taken

    def give_back(self, extents: Iterable[Extent]) -> None:
        self._returned.extend(extents)

    def shorten(self, end: int) -> None:
        """All that lies past `end` must have been given back."""
        self._merge_returned()
        self._free = [(start, min(length, end - start)) for start, length in self._free if start < end]
        self.end = min(self.end, end)

    def _merge_returned(self) -> None:
        if not self._returned:
            return
        pieces, self._free = self._free + [self._returned.popleft() for _ in range(len(self._returned))], []
        for start, length in sorted(pieces):
            if self._free and sum(self._free[-1]) == start:
                start, length = self._free[-1][0], self._free.pop()[1] + length
            self._free.append((start, length))


def cut(extents: Iterable[Extent], every: int) -> list[tuple[int, int, int]]:
    """(place in the data, start, length), with no piece across a multiple of `every`."""
    pieces, place = [], 0
    for start, length in extents:
        while length:
            step = min(length, every - start % every)
            pieces.append((place, start, step))
            place, start, length = place + step, start + step, length - step
    return pieces
