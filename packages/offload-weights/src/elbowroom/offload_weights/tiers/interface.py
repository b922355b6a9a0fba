"""The interface of a tier, which loads elements of a `Source` onto a device within a fixed number of bytes."""

from typing import Protocol

from torch import Tensor

from .source import Source


class Load(Protocol):
    """Elements that are on the device or on their way to it."""

    def finish(self) -> Tensor:
        """Return the flat elements, ready for use on the current stream. It can be called again until `release`."""

    def release(self) -> None:
        """Free the load's space. No further operation may use its elements."""


class Tier(Protocol):
    """Loads weights onto one device."""

    def prefetch_bytes(self, free: int) -> int:
        """Return how many bytes are worth prefetching, given the `free` bytes. It is called once per operation."""

    def start(self, source: Source, first: int, stop: int) -> Load | None:
        """Start loading elements `first:stop`, or return None if there is no contiguous space for them."""

    def close(self) -> None:
        """Free the tier's threads and memory. Every load must have been released."""
