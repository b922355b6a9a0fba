"""What a tier does: it moves flat tensors of bytes, and decides nothing."""

from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor


class Arrival(Protocol):
    def finish(self) -> Tensor:
        """The bytes, ready for use on the current stream. A failed read is an `OSError`."""

    def abandon(self) -> None:
        """Never waits."""


class Stored(Protocol):
    def finish(self) -> None:
        """From here on the original may be freed. A failed write is an `OSError`."""

    def fetch(self) -> Arrival: ...

    def discard(self) -> None:
        """Never waits, and may come at any point."""


class Tier(Protocol):
    def current_stream(self) -> Any: ...

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        """Make the current stream and these wait for each other. `tensor` is about to be used on the current one."""

    def store(self, payload: Tensor, streams: Collection[Any]) -> Stored:
        """Start a copy. Work that is queued on `streams` may still be writing `payload`."""


class Parked:
    """Bytes that are too few to move. They stand for their own copy and arrival."""

    def __init__(self, payload: Tensor) -> None:
        self._payload = payload

    def finish(self) -> Any:
        return self._payload

    def fetch(self) -> "Parked":
        return self

    def discard(self) -> None:
        """They go with this object."""

    abandon = discard
