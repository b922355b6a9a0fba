"""The scheduler: which streamed weights are on the device or on their way. It is the same for every tier."""

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, count, islice

import torch
from torch import Tensor

from ..tiers.arena import padded
from ..tiers.interface import Load, Tier
from ..tiers.source import Source
from ..tiers.stores import Store
from .order import BACKWARD, FORWARD, RECOMPUTE, Order, Span
from .stats import Stats

_MOST_AHEAD = 16
_Key = tuple[Source, int, int]


class Weight:
    """A streamed parameter's memory, which its views share. An edit gives it another source."""

    def __init__(self, window: "Window", source: Source, name: str) -> None:
        self.window, self.source, self.name, self.dtype = window, source, name, source.dtype
        self.number = window.register(self)
        self.is_frozen_by_user = False

    def cast(self, dtype: torch.dtype) -> "Weight":
        """A copy, which is made anew for each use. To the scheduler it is this weight."""
        twin = object.__new__(Weight)
        vars(twin).update(vars(self), dtype=dtype)
        return twin

    def read(self, first: int = 0, last: int | None = None) -> Tensor:
        """Into memory of its own, outside the window."""
        return self.source.read(self.window.device, first, last).to(self.dtype)

    def write(self, values: Tensor) -> None:
        self.source = self.window.store.put(values)


class Window:
    def __init__(self, device: torch.device, store: Store, stats: Stats) -> None:
        self.device, self.store, self.stats = device, store, stats
        self.lock = threading.RLock()  # held for a whole operation, so that threads share one budget
        self._weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self._numbers = count()
        self._loads: dict[_Key, Load] = {}
        self._used: set[_Key] = set()
        self._order = Order(())
        self._tier: Tier | None = None
        self._has_warned = False

    def register(self, weight: Weight) -> int:
        self._weights[number := next(self._numbers)] = weight
        return number

    def open(self, make_tier: Callable[[], Tier], expected: Sequence[Weight]) -> None:
        self._order = Order([(weight.number, 0, weight.source.numel) for weight in expected])
        self._make_tier, self._tier, self._process = make_tier, make_tier(), os.getpid()

    def close(self) -> None:
        """What still refers to a streamed weight, such as an old graph, reads it anew for each use."""
        with self.lock:
            if self._tier is not None and self._process == os.getpid():
                self._keep_only({})
                self._tier.close()
            self._tier = None

    def bring(self, needs: Sequence[tuple[Weight, int, int]]) -> list[Tensor]:
        """With the lock held. The flat elements for one operation, which are good until the next call."""
        if self._tier is None:
            return [weight.read(first, last) for weight, first, last in needs]
        started = time.perf_counter()
        if self._process != os.getpid():  # a fork has no threads
            self._tier, self._loads, self._process = self._make_tier(), {}, os.getpid()
        in_backward = torch._C._current_graph_task_id() != -1
        phase = (RECOMPUTE if torch.is_grad_enabled() else BACKWARD) if in_backward else FORWARD
        due = {}
        for weight, first, last in needs:
            self._order.note((phase, (weight.number, first, last)))
            due[weight.source, first, last] = _size((weight.source, first, last))
        self._schedule(self._tier, due)
        try:
            values = {key: self._loads[key].finish() if key in self._loads else self._read(key) for key in due}
        except BaseException:  # a later use tries again
            self._keep_only({})
            raise
        self.stats.wait_seconds += time.perf_counter() - started
        found = []
        for weight, first, last in needs:
            own = values[weight.source, first, last]
            found.append(own if weight.dtype == weight.source.dtype else own.to(weight.dtype))
        return found

    def _schedule(self, tier: Tier, due: dict[_Key, int]) -> None:
        stats, total = self.stats, sum(due.values())
        if total > stats.window_bytes:
            self._warn_of(total)
        room = tier.room_ahead(free := max(stats.window_bytes - total, 0))
        ahead = self._ahead(due, room) if room else {}
        # A tier may read further ahead than the window reaches, but what has been used takes room while it is kept.
        beyond = {key for key, end in zip(ahead, accumulate(ahead.values()), strict=True) if end > free}
        self._keep_only((due | ahead).keys() - (beyond & self._used))
        used = self._used & self._loads.keys()
        self._used = used | due.keys()
        for key in due:
            if key in self._loads:
                stats.prefetched += key not in used
            elif not self._start(tier, key):  # what is left of the room is in pieces
                self._keep_only({})
                for each in due:
                    self._start(tier, each)
                break
        for key in ahead:
            if key not in self._loads and not self._start(tier, key):
                break
        stats.peak_bytes = max(stats.peak_bytes, stats.resident_bytes + total + min(sum(ahead.values()), free))

    def _ahead(self, due: dict[_Key, int], room: int) -> dict[_Key, int]:
        """As many of the next as fit, in order, with their sizes."""
        ahead: dict[_Key, int] = {}
        for span in islice(self._order.upcoming(), _MOST_AHEAD):
            if (key := self._key(span)) is not None and key not in due and key not in ahead:
                if (room := room - _size(key)) < 0:
                    break
                ahead[key] = _size(key)
        return ahead

    def _key(self, span: Span) -> _Key | None:
        weight = self._weights.get(span[0])
        return None if weight is None else (weight.source, span[1], span[2])

    def _start(self, tier: Tier, key: _Key) -> bool:
        if (load := tier.start(*key)) is not None:
            self._loads[key] = load
            self._count(key)
        return load is not None

    def _read(self, key: _Key) -> Tensor:
        self._count(key)
        return key[0].read(self.device, key[1], key[2])

    def _count(self, key: _Key) -> None:
        self.stats.loads += 1
        self.stats.loaded_bytes += (key[2] - key[1]) * key[0].dtype.itemsize

    def _keep_only(self, wanted: Container[_Key]) -> None:
        for key in [key for key in self._loads if key not in wanted]:
            self._loads.pop(key).release()

    def _warn_of(self, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"An operation takes {size:,} bytes of streamed weights at once, and the budget leaves them "
                f"{self.stats.window_bytes:,}. It is passed while such an operation runs.",
                RuntimeWarning,
                stacklevel=2,
            )


def _size(key: _Key) -> int:
    return padded((key[2] - key[1]) * key[0].dtype.itemsize)
