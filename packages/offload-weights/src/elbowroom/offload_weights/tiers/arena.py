"""An allocator for slots in one reusable buffer."""

import bisect

SLOT_ALIGNMENT = 512  # This is the CUDA allocator's alignment, and alignment decides which kernels run.


def padded(size: int) -> int:
    return -(-size // SLOT_ALIGNMENT) * SLOT_ALIGNMENT


class Arena:
    """Tracks which byte ranges of a buffer are in use. It does not hold the buffer."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: list[tuple[int, int]] = []  # These are the starts and ends of allocated slots, sorted.

    def allocate(self, size: int) -> int | None:
        """Return the start of a new slot, or None if no gap fits it. Using the lowest gap touches the fewest pages."""
        start, size = 0, padded(size)
        for slot_start, slot_end in [*self._slots, (self._size, self._size)]:
            if slot_start - start >= size:
                bisect.insort(self._slots, (start, start + size))
                return start
            start = slot_end
        return None

    def free(self, start: int) -> None:
        del self._slots[bisect.bisect_left(self._slots, (start, start))]
