"""How many rows a piece has. It sees no tensors."""

import math

_LONGEST_WAIT = 64  # times `grow_after`


class PieceSize:
    def __init__(self, most: int | None, grow_after: int | None) -> None:
        self.value = self._most = most
        self._grow_after = self._wait = grow_after or math.inf
        self._successes = 0
        self._before_growing: int | None = None

    def spans(self, start: int, end: int) -> list[tuple[int, int]]:
        """As few as will do, and even, with the largest first."""
        spans = []
        for left in range(_ceiling(end - start, self.value or max(end - start, 1)), 0, -1):
            spans.append((start, start := start + _ceiling(end - start, left)))
        return spans

    def failed(self, rows: int) -> None:
        if self._before_growing is not None and self._before_growing < rows:
            self.value, self._wait = self._before_growing, min(2 * self._wait, _LONGEST_WAIT * self._grow_after)
        else:
            self.value = _ceiling(rows, 2)
        self._before_growing, self._successes = None, 0

    def finished(self, rows: int) -> None:
        """A whole batch. In time the next gets fewer pieces."""
        if self.value is None:
            return
        if self._before_growing is not None:
            self._before_growing, self._wait = None, self._grow_after
        self._successes += 1
        pieces = _ceiling(rows, self.value)
        if pieces > 1 and self._successes >= self._wait:
            larger = min(_ceiling(rows, pieces * 3 // 4), self._most or rows)
            if larger > self.value:
                self._before_growing, self.value, self._successes = self.value, larger, 0


def _ceiling(count: int, divisor: int) -> int:
    return -(-count // divisor)
