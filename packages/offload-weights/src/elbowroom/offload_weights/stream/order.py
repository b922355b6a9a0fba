"""Prediction of which weights are used next, from the order in which they were used before."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

Span = tuple[int, int, int]  # A span is a weight's number and a range of its elements.
FORWARD, BACKWARD, RECOMPUTE = range(3)
Step = tuple[int, Span]  # A step includes the phase, because the order differs between phases.

_MAX_STEPS = 2**18


class AccessOrder:
    """Learns which span follows which. At first it assumes `expected` for forward, and the reverse for backward."""

    def __init__(self, expected: Sequence[Span]) -> None:
        self._expected_next: dict[Step, Step] = {}
        for earlier, later in pairwise(expected):
            self._expected_next |= {(phase, earlier): (phase, later) for phase in (FORWARD, RECOMPUTE)}
            self._expected_next[BACKWARD, later] = BACKWARD, earlier
        self._observed_next: dict[Step, tuple[Step, bool]] = {}  # The flag says whether it is stable.
        self._last: Step | None = None

    def record(self, step: Step) -> None:
        """Record that `step` followed the previous one."""
        last, self._last = self._last, step
        if last is None or last == step:
            return
        if len(self._observed_next) > _MAX_STEPS:
            self._observed_next.clear()
        # A successor that changes between passes, such as a routed expert, is not worth prefetching.
        self._observed_next[last] = step, self._observed_next.get(last, (step,))[0] == step

    def upcoming(self) -> Iterator[Span]:
        """Yield the predicted next spans. The sequence may be an endless cycle."""
        step = self._last
        while step is not None:
            if step in self._observed_next:
                step, is_stable = self._observed_next[step]
                if not is_stable:
                    return
            elif (step := self._expected_next.get(step)) is None:
                return
            yield step[1]
