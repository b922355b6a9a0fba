"""From a GPU to pooled host memory on a side stream, and to disk past the pool's budget.

The host never waits for the pool. Streams wait for each other, and all copies share one stream, which keeps
the reuse of the pool in order.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from .extents import Extent, Extents, cut
from .gpu import Gpu
from .interface import Stored, Tier

_LARGEST_SLAB = 2**28  # a power of two, which is what PyTorch rounds pinned memory up to
_ALIGNMENT = 512


class HostPool:
    """Slabs that are made as they are needed, and used again. A tensor may lie across several."""

    def __init__(self, gpu: Gpu, budget: int) -> None:
        self._gpu, self.extents = gpu, Extents()
        self._slab = min(_LARGEST_SLAB, 1 << max((budget // 8).bit_length() - 1, 12))
        self._capacity = budget // self._slab * self._slab
        self._slabs: list[Tensor] = []

    def take(self, size: int) -> list[Extent] | None:
        extents = self.extents.take(-(-size // _ALIGNMENT) * _ALIGNMENT, self._capacity)
        try:
            while extents and len(self._slabs) * self._slab < sum(extents[-1]):
                self._slabs.append(self._gpu.host_memory(self._slab))
        except (MemoryError, RuntimeError):  # the system has no more to give
            assert extents is not None
            self._capacity = len(self._slabs) * self._slab
            self.extents.give_back(extents)
            self.extents.shorten(self._capacity)
            return None
        return extents

    def pairs(self, extents: list[Extent], payload: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each piece of the pool, with its piece of `payload`."""
        parts = [(payload[place : place + length], start) for place, start, length in cut(extents, self._slab)]
        return [(self._slabs[start // self._slab][start % self._slab :][: part.numel()], part) for part, start in parts]


class PinnedTier:
    def __init__(self, gpu: Gpu, budget: int, overflow: Tier, in_background: bool) -> None:
        self.gpu, self.pool, self._overflow = gpu, HostPool(gpu, budget), overflow
        self.side = gpu.new_stream()
        self.in_background = in_background

    def current_stream(self) -> Any:
        return self.gpu.current_stream()

    def join(self, streams: Collection[Any], tensor: Tensor | None = None) -> None:
        current = self.current_stream()
        for stream in (stream for stream in streams if stream != current):
            current.wait_stream(stream)
            stream.wait_stream(current)
            if tensor is not None:
                self.gpu.note_use(tensor, current)

    def store(self, payload: Tensor, streams: Collection[Any]) -> Stored:
        streams = {*streams, self.current_stream()}
        extents = self.pool.take(payload.numel())
        return self._overflow.store(payload, streams) if extents is None else _OnHost(self, payload, streams, extents)


class _OnHost:
    def __init__(self, tier: PinnedTier, payload: Tensor, streams: Collection[Any], extents: list[Extent]) -> None:
        self._tier, self._streams, self._extents, self._size = tier, streams, extents, payload.numel()
        self._payload: Tensor | None = payload
        for stream in streams:
            tier.side.wait_stream(stream)  # until it is written
        tier.gpu.copy(tier.pool.pairs(extents, payload), tier.side)
        self._copied = tier.side.record_event()
        if not tier.in_background:
            self.finish()

    def finish(self) -> None:
        if self._payload is not None:
            for stream in self._streams:
                stream.wait_event(self._copied)  # before its memory is used for something else
            self._payload = None

    def fetch(self) -> "_FromHost":
        return _FromHost(self._tier, self._extents, self._size)

    def discard(self) -> None:
        self.finish()
        self._tier.pool.extents.give_back(self._extents)


class _FromHost:
    def __init__(self, tier: PinnedTier, extents: list[Extent], size: int) -> None:
        self._gpu, self._home = tier.gpu, tier.current_stream()
        self._payload = tier.gpu.device_memory(size)
        tier.side.wait_stream(self._home)  # until that memory's last use is over
        tier.gpu.copy([(part, piece) for piece, part in tier.pool.pairs(extents, self._payload)], tier.side)
        self._copied = tier.side.record_event()
        if not tier.in_background:
            self.abandon()

    def finish(self) -> Tensor:
        stream = self._gpu.current_stream()
        stream.wait_event(self._copied)  # before it is read
        if stream != self._home:
            self._gpu.note_use(self._payload, stream)
        return self._payload

    def abandon(self) -> None:
        self._home.wait_event(self._copied)  # before its memory is used for something else
