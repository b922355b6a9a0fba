"""The interface of a tier. A tier moves flat byte tensors, and makes no decisions."""

from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor


class Fetch(Protocol):
    """A read from a tier back to the device that is under way."""

    def finish(self) -> Tensor:
        """Return the bytes, ready for use on the current stream. A failed read raises `OSError`."""

    def abandon(self) -> None:
        """Give up on the read without blocking."""


class StoredCopy(Protocol):
    """A copy of a payload in a tier. It may still be being written."""

    def finish(self) -> None:
        """Wait until the original may be freed. A failed write raises `OSError`."""

    def fetch(self) -> Fetch:
        """Start reading the copy back to the device."""

    def discard(self) -> None:
        """Free the copy's space without blocking. This may be called at any point."""


class Tier(Protocol):
    """A place that holds one device's offloaded bytes."""

    def current_stream(self) -> Any:
        """Return the device's current stream, or None for a CPU."""

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        """Make the current stream and `streams` wait for each other. `tensor` will be used on the current stream."""

    def store(self, payload: Tensor, streams: Collection[Any]) -> StoredCopy:
        """Start copying `payload`, which kernels queued on `streams` may still be writing."""


class DeviceCopy:
    """A payload too small to offload. It stays on the device, and acts as both a `StoredCopy` and a `Fetch`."""

    def __init__(self, payload: Tensor) -> None:
        self._payload = payload

    def finish(self) -> Any:
        return self._payload

    def fetch(self) -> "DeviceCopy":
        return self

    def discard(self) -> None:
        """Do nothing, because the bytes are freed with this object."""

    abandon = discard
