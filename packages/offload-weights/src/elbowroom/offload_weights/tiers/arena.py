"""Places in one buffer that is used again and again."""

import bisect

PLACE_ALIGNMENT = 512  # as on a GPU, where it decides which kernels may run


def padded(size: int) -> int:
    return -(-size // PLACE_ALIGNMENT) * PLACE_ALIGNMENT


class Arena:
    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: list[tuple[int, int]] = []  # starts and ends, in order

    def take(self, size: int) -> int | None:
        """The lowest place that is free, so that few pages are ever touched."""
        start, size = 0, padded(size)
        for taken_start, taken_end in [*self._taken, (self._size, self._size)]:
            if taken_start - start >= size:
                bisect.insort(self._taken, (start, start + size))
                return start
            start = taken_end
        return None

    def give_back(self, start: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (start, start))]
