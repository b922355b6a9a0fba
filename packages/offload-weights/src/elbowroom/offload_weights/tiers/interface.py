"""What a tier does: it brings elements of a source to a device, within the room that it was given."""

from typing import Protocol

from torch import Tensor

from .source import Source


class Load(Protocol):
    def finish(self) -> Tensor:
        """The flat elements, ready for use on the current stream. It may be called again, until `release`."""

    def release(self) -> None:
        """Nothing more will be queued that uses them."""


class Tier(Protocol):
    def room_ahead(self, free: int) -> int:
        """The bytes that are worth starting early, given the free room. Asked once for each operation."""

    def start(self, source: Source, first: int, last: int) -> Load | None:
        """None if its free room is not in one piece."""

    def close(self) -> None:
        """With every load released."""
