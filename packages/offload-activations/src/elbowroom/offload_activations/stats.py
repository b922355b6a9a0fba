"""What a manager has done."""

from dataclasses import dataclass, fields


@dataclass
class Stats:
    """Totals since the manager was made, or since `reset()`. Parameters and their views are in none of them."""

    offloaded_bytes: int = 0  # that left the device
    offloaded_tensors: int = 0
    kept_bytes: int = 0  # that have not
    kept_tensors: int = 0
    deduplicated_bytes: int = 0  # saved again, from a storage that was saved already
    deduplicated_tensors: int = 0
    peak_resident_bytes: int = 0  # the most that counted against a device's budget at once
    wait_seconds: float = 0.0  # for which forward or backward was blocked. A GPU's streams wait unseen

    def reset(self) -> None:
        for field in fields(self):
            setattr(self, field.name, field.default)
