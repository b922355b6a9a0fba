"""What streaming holds, and what it has done."""

from dataclasses import dataclass


@dataclass
class Stats:
    budget_bytes: int
    resident_bytes: int  # parameters and buffers that stay on the device
    streamed_bytes: int
    window_bytes: int  # the room for streamed weights that are in use or on their way

    # Since the start, or since `reset()`:
    loaded_bytes: int = 0
    loads: int = 0
    prefetched: int = 0  # loads that had been started before they were asked for
    peak_bytes: int = 0  # the most that counted against the budget at once
    wait_seconds: float = 0.0  # that the calling thread spent on getting weights. A GPU's streams wait unseen

    def reset(self) -> None:
        self.loaded_bytes = self.loads = self.prefetched = self.peak_bytes = 0
        self.wait_seconds = 0.0
