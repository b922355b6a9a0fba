"""The scheduler, which decides which streamed weights are on the device or being prefetched. All tiers share it."""

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Container, Sequence
from itertools import accumulate, count, islice

import torch
from torch import Tensor

from ..private_api import backward_pass_id
from ..tiers.arena import padded
from ..tiers.buffer import piece_memory
from ..tiers.interface import Load, Tier
from ..tiers.source import Source
from ..tiers.stores import Store
from .order import BACKWARD, FORWARD, RECOMPUTE, AccessOrder
from .stats import Stats

_MAX_PREFETCHED = 16
_Key = tuple[Source, int, int]


class Weight:
    """The values of a streamed parameter, shared by all of its views. An edit replaces its `source`."""

    def __init__(self, window: "Window", source: Source, name: str) -> None:
        self.window, self._source, self.name = window, source, name
        self.dtype, self.numel = source.dtype, source.numel
        self.number = window.register(self)
        self.is_frozen_by_user = False

    @property
    def source(self) -> Source:
        return self._source

    def cast(self, dtype: torch.dtype, requires_grad: bool) -> "Weight | None":
        """Return a clone that is cast to `dtype` on every use, or None if the cast should be made now.

        The scheduler treats the clone as the same weight. `requires_grad` is that of the tensor that is being cast.
        """
        if not torch.is_grad_enabled():  # Nothing will be saved for backward.
            return None
        clone = object.__new__(Weight)
        vars(clone).update(vars(self), dtype=dtype)
        return clone

    def replacement(self, values: Tensor) -> "Weight":
        """Store the flat tensor `values` as a new weight of the same kind. This one does not change."""
        return Weight(self.window, self.window.store.put(values), self.name)

    def read(self, first: int = 0, stop: int | None = None) -> Tensor:
        """Return elements `first:stop` in new device memory, outside the window."""
        self.window.count_transfer(self.source.stored_bytes(first, self.numel if stop is None else stop))
        return self.source.read(self.window.device, first, stop).to(self.dtype)

    def read_piece(self, first: int, stop: int) -> Tensor:
        """Return elements `first:stop`, at most a piece, on the CPU. They may be a view of the store."""
        return self.source.copy_to(piece_memory(stop - first, self.source.dtype), first).to(self.dtype)

    def write(self, values: Tensor) -> None:
        """Replace the weight's values with a stored copy of the flat tensor `values`."""
        self._source = self.window.store.put(values)


class Window:
    """The part of the budget that holds streamed weights while they are in use or being prefetched."""

    def __init__(self, device: torch.device, store: Store, stats: Stats) -> None:
        self.device, self.store, self.stats = device, store, stats
        self.lock = threading.RLock()  # It is held for a whole operation, so that threads share one budget.
        self._weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self._numbers = count()
        self._loads: dict[_Key, Load] = {}
        self._used: set[_Key] = set()
        # Weights that have a copy on the device, by number. A copy is read on first use, and again after an edit.
        self._cache: dict[int, tuple[Source, Tensor] | None] = {}
        self.oversized: set[int] = set()  # Unless they are cached, these weights are read outside the window.
        self.clones: Window | None = None  # While this is set, a weight's clone is stored there and stays streamed.
        self._order = AccessOrder(())
        self._tier: Tier | None = None
        self._has_warned = False
        self.labels: dict[int, str] = {}  # A thread's transfers are counted under its label.

    @classmethod
    def unscheduled(cls, device: torch.device, store: Store) -> "Window":
        """Make a window that is never opened, for values that are read afresh on every use."""
        return cls(device, store, Stats(0, 0, 0, 0))

    def register(self, weight: Weight) -> int:
        """Give a weight a number, by which the access order refers to it."""
        self._weights[number := next(self._numbers)] = weight
        return number

    def open(self, make_tier: Callable[[], Tier], expected: Sequence[Weight]) -> None:
        """Start scheduling, with `expected` as the first guess at the order of use."""
        self._order = AccessOrder([(weight.number, 0, weight.numel) for weight in expected])
        self._make_tier, self._tier, self._process = make_tier, make_tier(), os.getpid()

    def cache(self, weights: Sequence[Weight]) -> None:
        """Keep a copy of these weights, and of no others, on the device. The copies are outside the window."""
        with self.lock:
            self._cache = {weight.number: self._cache.get(weight.number) for weight in weights}

    def is_cached(self, weight: Weight) -> bool:
        return weight.number in self._cache

    def count_transfer(self, size: int) -> None:
        """Count bytes that cross the link for the calling thread."""
        self.stats.link_bytes[self.labels.get(threading.get_ident(), "")] += size

    def close(self) -> None:
        """Free the tier. Anything that still uses a streamed weight, such as an old graph, then reads it every time."""
        with self.lock:
            if self._tier is not None and self._process == os.getpid():
                self._keep_only({})
                self._tier.close()
            self._tier, self._cache = None, {}

    def fetch(self, needs: Sequence[tuple[Weight, int, int]]) -> list[Tensor]:
        """Load the (weight, first, stop) ranges that one operation needs, and return them as flat tensors.

        The caller must hold `lock`. The tensors are valid until the next call.
        """
        if (self._cache or self.oversized) and any(self._is_outside(need[0]) for need in needs):
            streamed = [need for need in needs if not self._is_outside(need[0])]
            loads = iter(self.fetch(streamed) if streamed else ())
            return [self._cached(*need) if self._is_outside(need[0]) else next(loads) for need in needs]
        if self._tier is None:
            return [weight.read(first, stop) for weight, first, stop in needs]
        started = time.perf_counter()
        if self._process != os.getpid():  # A forked child has none of the tier's threads.
            self._tier, self._loads, self._process = self._make_tier(), {}, os.getpid()
        in_backward = backward_pass_id() != -1
        phase = (RECOMPUTE if torch.is_grad_enabled() else BACKWARD) if in_backward else FORWARD
        due = {}
        for weight, first, stop in needs:
            self._order.record((phase, (weight.number, first, stop)))
            due[weight.source, first, stop] = _size((weight.source, first, stop))
        self._schedule(self._tier, due)
        try:
            values = {key: self._loads[key].finish() if key in self._loads else self._read(key) for key in due}
        except BaseException:  # Dropping every load lets a later use try again.
            self._keep_only({})
            raise
        self.stats.wait_seconds += time.perf_counter() - started
        results = []
        for weight, first, stop in needs:
            loaded = values[weight.source, first, stop]
            results.append(loaded if weight.dtype == weight.source.dtype else loaded.to(weight.dtype))
        return results

    def _is_outside(self, weight: Weight) -> bool:
        return weight.number in self._cache or weight.number in self.oversized

    def _cached(self, weight: Weight, first: int, stop: int) -> Tensor:
        """Return elements of a weight from its copy on the device, which is read first if it is missing or stale."""
        if weight.number not in self._cache:
            return self._read((weight.source, first, stop)).to(weight.dtype)
        source, entry = weight.source, self._cache[weight.number]
        if entry is None or entry[0] is not source:
            entry = self._cache[weight.number] = None  # The stale copy is freed before the new one is made.
            with torch.inference_mode(False):
                entry = self._cache[weight.number] = source, self._read((source, 0, source.numel))
        return entry[1][first:stop].to(weight.dtype)

    def _schedule(self, tier: Tier, due: dict[_Key, int]) -> None:
        """Release the loads that are no longer wanted, start those that are `due`, and prefetch the next ones."""
        stats, total = self.stats, sum(due.values())
        if total > stats.window_bytes:
            self._warn_over_budget(total)
        capacity = tier.prefetch_bytes(free := max(stats.window_bytes - total, 0))
        ahead = self._next_to_prefetch(due, capacity) if capacity else {}
        # A tier may prefetch beyond the window, but a load that has been used occupies memory while it is kept.
        beyond = {key for key, end in zip(ahead, accumulate(ahead.values()), strict=True) if end > free}
        self._keep_only((due | ahead).keys() - (beyond & self._used))
        used = self._used & self._loads.keys()
        self._used = used | due.keys()
        for key in due:
            if key in self._loads:
                stats.prefetched += key not in used
            elif not self._start(tier, key):  # The free space is fragmented, so start afresh.
                self._keep_only({})
                for due_key in due:
                    self._start(tier, due_key)
                break
        for key in ahead:
            if key not in self._loads and not self._start(tier, key):
                break
        stats.peak_bytes = max(stats.peak_bytes, stats.resident_bytes + total + min(sum(ahead.values()), free))

    def _next_to_prefetch(self, due: dict[_Key, int], capacity: int) -> dict[_Key, int]:
        """Return the predicted next loads that fit in `capacity` bytes, in order, with their sizes."""
        ahead: dict[_Key, int] = {}
        for number, first, stop in islice(self._order.upcoming(), _MAX_PREFETCHED):
            weight = None if number in self._cache else self._weights.get(number)
            if weight is not None and (key := (weight.source, first, stop)) not in due and key not in ahead:
                if (capacity := capacity - _size(key)) < 0:
                    break
                ahead[key] = _size(key)
        return ahead

    def _start(self, tier: Tier, key: _Key) -> bool:
        """Start a load, and tell whether the tier had space for it."""
        if (load := tier.start(*key)) is not None:
            self._loads[key] = load
            self._count(key)
        return load is not None

    def _read(self, key: _Key) -> Tensor:
        """Read elements outside the window, because the tier had no space for them."""
        self._count(key)
        return key[0].read(self.device, key[1], key[2])

    def _count(self, key: _Key) -> None:
        self.stats.loads += 1
        self.stats.loaded_bytes += (key[2] - key[1]) * key[0].dtype.itemsize
        self.count_transfer(key[0].stored_bytes(key[1], key[2]))

    def _keep_only(self, wanted: Container[_Key]) -> None:
        for key in [key for key in self._loads if key not in wanted]:
            self._loads.pop(key).release()

    def _warn_over_budget(self, size: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"An operation takes {size:,} bytes of streamed weights at once, but the window holds only "
                f"{self.stats.window_bytes:,}. The budget is exceeded while such an operation runs.",
                RuntimeWarning,
                stacklevel=2,
            )


def _size(key: _Key) -> int:
    return padded((key[2] - key[1]) * key[0].dtype.itemsize)
