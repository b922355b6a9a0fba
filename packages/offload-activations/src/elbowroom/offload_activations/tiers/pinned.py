"""The host-memory tier for a GPU. It copies to a pool on a side stream, and overflows to disk when the pool is full.

The host never blocks on these copies, because only streams wait for each other. All copies share one stream, so a
reused part of the pool is always written after its last read.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from .extents import Extent, Extents, split_extents
from .gpu import Gpu
from .interface import StoredCopy, Tier

_LARGEST_SLAB = 2**28  # PyTorch rounds pinned allocations up to a power of two.
_ALIGNMENT = 512


class HostPool:
    """Host memory within a budget, in slabs that are allocated on demand and reused. A tensor may span several."""

    def __init__(self, gpu: Gpu, budget: int) -> None:
        self._gpu, self.extents = gpu, Extents()
        self._slab = min(_LARGEST_SLAB, 1 << max((budget // 8).bit_length() - 1, 12))
        self._capacity = budget // self._slab * self._slab
        self._slabs: list[Tensor] = []

    def allocate(self, size: int) -> list[Extent] | None:
        """Allocate `size` bytes, or return None if the budget or the system's pinned memory has run out."""
        extents = self.extents.allocate(-(-size // _ALIGNMENT) * _ALIGNMENT, self._capacity)
        try:
            while extents and len(self._slabs) * self._slab < sum(extents[-1]):
                self._slabs.append(self._gpu.host_memory(self._slab))
        except (MemoryError, RuntimeError):  # The system is out of pinned memory.
            assert extents is not None
            self._capacity = len(self._slabs) * self._slab
            self.extents.free(extents)
            self.extents.truncate(self._capacity)
            return None
        return extents

    def pairs(self, extents: list[Extent], payload: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each piece of the pool in `extents` with the matching piece of `payload`."""
        parts = [(payload[at : at + length], start) for at, start, length in split_extents(extents, self._slab)]
        return [(self._slabs[start // self._slab][start % self._slab :][: part.numel()], part) for part, start in parts]


class PinnedTier:
    """A tier in a `HostPool`. Payloads that do not fit go to the `overflow` tier."""

    def __init__(self, gpu: Gpu, budget: int, overflow: Tier, background: bool) -> None:
        self.gpu, self.pool, self._overflow = gpu, HostPool(gpu, budget), overflow
        self.side_stream = gpu.new_stream()
        self.background = background

    def current_stream(self) -> Any:
        return self.gpu.current_stream()

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        current = self.current_stream()
        for stream in set(streams) - {current}:
            current.wait_stream(stream)
            stream.wait_stream(current)
            if tensor is not None:
                self.gpu.record_stream(tensor, current)

    def store(self, payload: Tensor, streams: Collection[Any]) -> StoredCopy:
        streams = {*streams, self.current_stream()}
        extents = self.pool.allocate(payload.numel())
        return self._overflow.store(payload, streams) if extents is None else _OnHost(self, payload, streams, extents)


class _OnHost:
    """A `StoredCopy` in the host pool."""

    def __init__(self, tier: PinnedTier, payload: Tensor, streams: Collection[Any], extents: list[Extent]) -> None:
        self._tier, self._streams, self._extents, self._size = tier, streams, extents, payload.numel()
        self._payload: Tensor | None = payload
        for stream in streams:
            tier.side_stream.wait_stream(stream)  # The copy must wait until the payload is written.
        tier.gpu.copy(tier.pool.pairs(extents, payload), tier.side_stream)
        self._copied = tier.side_stream.record_event()
        if not tier.background:
            self.finish()

    def finish(self) -> None:
        if self._payload is not None:
            for stream in self._streams:
                stream.wait_event(self._copied)  # The payload's memory must outlast the copy.
            self._payload = None

    def fetch(self) -> "_FromHost":
        return _FromHost(self._tier, self._extents, self._size)

    def discard(self) -> None:
        self.finish()
        self._tier.pool.extents.free(self._extents)


class _FromHost:
    """A `Fetch` from the host pool."""

    def __init__(self, tier: PinnedTier, extents: list[Extent], size: int) -> None:
        self._gpu, self._allocation_stream = tier.gpu, tier.current_stream()
        self._payload = tier.gpu.device_memory(size)
        tier.side_stream.wait_stream(self._allocation_stream)  # The new memory may still be in use.
        tier.gpu.copy([(part, piece) for piece, part in tier.pool.pairs(extents, self._payload)], tier.side_stream)
        self._copied = tier.side_stream.record_event()
        if not tier.background:
            self.abandon()

    def finish(self) -> Tensor:
        stream = self._gpu.current_stream()
        stream.wait_event(self._copied)  # The payload must not be read before the copy ends.
        if stream != self._allocation_stream:
            self._gpu.record_stream(self._payload, stream)
        return self._payload

    def abandon(self) -> None:
        self._allocation_stream.wait_event(self._copied)  # The payload's memory must outlast the copy.
