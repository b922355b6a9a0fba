"""The counters behind `OffloadActivations.stats`."""

from dataclasses import dataclass, fields


@dataclass
class Stats:
    """Totals since the manager was made, or since `reset()`. Parameters and their views are never counted.

    Attributes:
        offloaded_bytes: The bytes that left the device.
        offloaded_tensors: The number of tensors that left the device.
        kept_bytes: The saved bytes that have not left the device.
        kept_tensors: The number of saved tensors that have not left the device.
        deduplicated_bytes: The bytes of tensors whose storage was already saved, and so moves only once.
        deduplicated_tensors: The number of those tensors.
        peak_resident_bytes: The most bytes that counted against one device's budget at a time.
        wait_seconds: The time that forward or backward was blocked on a copy. It omits waits between GPU streams.
    """

    offloaded_bytes: int = 0
    offloaded_tensors: int = 0
    kept_bytes: int = 0
    kept_tensors: int = 0
    deduplicated_bytes: int = 0
    deduplicated_tensors: int = 0
    peak_resident_bytes: int = 0
    wait_seconds: float = 0.0

    def reset(self) -> None:
        """Set every counter to zero."""
        for field in fields(self):
            setattr(self, field.name, field.default)
