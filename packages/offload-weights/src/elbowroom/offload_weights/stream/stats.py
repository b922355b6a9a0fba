"""The counters behind `Handle.stats`."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Stats:
    """How a streamed model's budget is divided, and what has been loaded since the start or since `reset()`.

    Attributes:
        budget_bytes: The budget.
        resident_bytes: The size of the parameters and buffers that stay on the device.
        streamed_bytes: The size of the weights that are streamed.
        window_bytes: The part of the budget for streamed weights that are in use or being prefetched.
        loaded_bytes: The bytes that were loaded.
        loads: The number of loads.
        prefetched: The number of loads that had started before an operation needed them.
        peak_bytes: The most bytes that counted against the budget at a time.
        wait_seconds: The time that the calling thread spent getting weights. It omits waits between GPU streams.
        link_bytes: The weights and gradients that crossed the link, in their stored dtypes, by `Handle.counting_as`.
    """

    budget_bytes: int
    resident_bytes: int
    streamed_bytes: int
    window_bytes: int
    loaded_bytes: int = 0
    loads: int = 0
    prefetched: int = 0
    peak_bytes: int = 0
    wait_seconds: float = 0.0
    link_bytes: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        """Set the counters to zero. The four sizes that describe the budget do not change."""
        self.loaded_bytes = self.loads = self.prefetched = self.peak_bytes = 0
        self.wait_seconds = 0.0
        self.link_bytes.clear()
