"""The policy that chooses the micro-batch size. It uses no tensors."""

from math import ceil, inf

_MAX_BACKOFF = 64  # The wait before trying a larger size is at most this many times `grow_after`.


class MicroBatchSize:
    """Halves the micro-batch size after an OOM error, and tries a larger one after enough successful batches.

    Attributes:
        value: The most rows in a micro-batch, or None for no limit.
    """

    def __init__(self, max_size: int | None, grow_after: int | None) -> None:
        self.value = self._max_size = max_size
        self._grow_after = self._wait = grow_after or inf
        self._successes = 0
        self._before_growing: int | None = None

    def spans(self, start: int, end: int) -> list[tuple[int, int]]:
        """Split a range of rows evenly into as few `(start, end)` spans as the size allows, with the largest first."""
        spans = []
        for remaining in range(ceil((end - start) / (self.value or max(end - start, 1))), 0, -1):
            spans.append((start, start := start + ceil((end - start) / remaining)))
        return spans

    def record_oom(self, rows: int) -> None:
        """Shrink after a micro-batch of `rows` ran out of memory. If the size had just grown, go back and back off."""
        if self._before_growing is not None and self._before_growing < rows:
            self.value, self._wait = self._before_growing, min(2 * self._wait, _MAX_BACKOFF * self._grow_after)
        else:
            self.value = ceil(rows / 2)
        self._before_growing, self._successes = None, 0

    def record_success(self, rows: int) -> None:
        """Count a finished batch of `rows`. After enough of them, grow to need a quarter fewer micro-batches."""
        if self.value is None:
            return
        if self._before_growing is not None:
            self._before_growing, self._wait = None, self._grow_after
        self._successes += 1
        micro_batches = ceil(rows / self.value)
        if micro_batches > 1 and self._successes >= self._wait:
            larger = min(ceil(rows / (micro_batches * 3 // 4)), self._max_size or rows)
            if larger > self.value:
                self._before_growing, self.value, self._successes = self.value, larger, 0
