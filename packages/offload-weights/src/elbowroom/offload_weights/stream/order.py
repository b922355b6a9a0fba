"""What is used next, as learned from what was used before. It sees no tensors."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

Span = tuple[int, int, int]  # a weight's number, and its first and last elements
FORWARD, BACKWARD, RECOMPUTE = range(3)
Step = tuple[int, Span]  # with the phase, as a weight has other neighbours in each

_MOST_STEPS = 2**18


class Order:
    def __init__(self, expected: Sequence[Span]) -> None:
        """Until it has seen better: forward goes as `expected`, and backward the other way."""
        self._guess: dict[Step, Step] = {}
        for earlier, later in pairwise(expected):
            self._guess |= {(phase, earlier): (phase, later) for phase in (FORWARD, RECOMPUTE)}
            self._guess[BACKWARD, later] = BACKWARD, earlier
        self._seen: dict[Step, tuple[Step, bool]] = {}  # what came next, and whether to count on it
        self._last: Step | None = None

    def note(self, step: Step) -> None:
        last, self._last = self._last, step
        if last is None or last == step:
            return
        if len(self._seen) > _MOST_STEPS:
            self._seen.clear()
        # What changes from pass to pass, as the choice of experts does, is not worth reading ahead.
        self._seen[last] = step, self._seen.get(last, (step,))[0] == step

    def upcoming(self) -> Iterator[Span]:
        """It may go round for ever."""
        step = self._last
        while step is not None:
            if step in self._seen:
                step, is_steady = self._seen[step]
                if not is_steady:
                    return
            elif (step := self._guess.get(step)) is None:
                return
            yield step[1]
