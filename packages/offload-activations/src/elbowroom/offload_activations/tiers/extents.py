"""An allocator for ranges of a file or a memory pool. One request may get several extents, so no gap is wasted."""

from collections import deque
from collections.abc import Iterable

Extent = tuple[int, int]  # An extent is a start and a length.


class Extents:
    """Allocates extents from one thread at a time. Any thread may free them without a lock, as finalizers must."""

    def __init__(self) -> None:
        self.end = 0  # No extent has ever reached past this offset.
        self._free: list[Extent] = []
        self._freed: deque[Extent] = deque()

    def allocate(self, size: int, capacity: float = float("inf")) -> list[Extent] | None:
        """Allocate `size` bytes from the lowest free space, or return None if `end` would exceed `capacity`."""
        self._merge_freed()
        if self.end + max(size - sum(length for _, length in self._free), 0) > capacity:
            return None
        allocated = []
        while size:
            if not self._free:
                self._free.append((self.end, size))
                self.end += size
            start, length = self._free.pop(0)
            if length > size:
                self._free.insert(0, (start + size, length - size))
                length = size
            allocated.append((start, length))
            size -= length
        return allocated

    def free(self, extents: Iterable[Extent]) -> None:
        self._freed.extend(extents)

    def truncate(self, end: int) -> None:
        """Drop the space past `end`, all of which must have been freed."""
        self._merge_freed()
        self._free = [(start, min(length, end - start)) for start, length in self._free if start < end]
        self.end = min(self.end, end)

    def _merge_freed(self) -> None:
        """Move freed extents to the free list, and join those that are adjacent."""
        if not self._freed:
            return
        pieces, self._free = self._free + [self._freed.popleft() for _ in range(len(self._freed))], []
        for start, length in sorted(pieces):
            if self._free and sum(self._free[-1]) == start:
                start, length = self._free[-1][0], self._free.pop()[1] + length
            self._free.append((start, length))


def split_extents(extents: Iterable[Extent], boundary: int) -> list[tuple[int, int, int]]:
    """Split extents at every multiple of `boundary`, into (offset in the data, start, length) triples."""
    pieces, offset = [], 0
    for start, length in extents:
        while length:
            step = min(length, boundary - start % boundary)
            pieces.append((offset, start, step))
            offset, start, length = offset + step, start + step, length - step
    return pieces
