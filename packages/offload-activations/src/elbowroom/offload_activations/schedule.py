"""The policy of what to offload and prefetch, and when. It is the same for every tier, and reads no tensor values."""

import bisect
import itertools
import os
import time
import warnings
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, NamedTuple

from .entries import Entry, EntryQueue, SharedStorages
from .saved import SavedStorage
from .stats import Stats
from .tiers.interface import DeviceCopy, Tier

_SAME_NODE = 4  # Backward visits nodes in reverse, but unpacks one node's tensors in the order they were saved.
_LOOK_AHEAD = 256  # Prefetching considers this many saved tensors.


class Limits(NamedTuple):
    """The options that bound what stays on a device."""

    budget: int
    min_resident: int  # This many of the storages needed soonest may stay on the device, even over the budget.
    min_bytes: int  # Smaller tensors are not worth offloading.


class Scheduler:
    """Keeps one device's saved tensors within a budget.

    Tensors are numbered as they are saved, and backward needs them in roughly the reverse order. So the oldest are
    offloaded first and prefetched last.
    """

    def __init__(self, tier: Tier, limits: Limits, stats: Stats) -> None:
        self.tier, self._limits, self._stats = tier, limits, stats
        self._counter = itertools.count(1)
        self._entries: dict[int, Entry] = {}  # The keys are the save numbers of live tensors.
        self._numbers: list[int] = []  # These are the same numbers, sorted.
        self._unpacked_in: dict[int, int] = {}  # It maps a save number to the last backward pass that used it.
        self._shared, self._resident = SharedStorages(), EntryQueue()
        self._uncopied = EntryQueue()  # These resident entries have no copy under way yet.
        self._offloaded_count = 0
        self.process = os.getpid()
        self._has_failed = False
        self._lock = Lock()
        self._released: deque[int] = deque()

    def save(self, tensor: Any, key: int) -> int:
        """Register a saved tensor whose storage has the id `key`, and return its save number.

        From now on the scheduler may free and restore the tensor's storage.
        """
        with self._locked():
            entry = self._shared.get(key)
            if entry is None:
                content = SavedStorage(tensor)
                entry = Entry(content, min(tensor.nbytes, content.nbytes))
                self._stats.kept_bytes += entry.kept_bytes
                self._stats.kept_tensors += 1
            else:
                self._stats.deduplicated_bytes += tensor.nbytes
                self._stats.deduplicated_tensors += 1
            self._shared.add(entry)
            number = next(self._counter)
            entry.content.tensors[number], self._entries[number] = tensor, entry
            entry.streams.add(self.tier.current_stream())
            self._numbers.append(number)
            return number

    def make_room(self, check_all: bool) -> None:
        """Start copying the oldest storages once the budget is half full, and free them once it is full.

        With `check_all`, every shared storage is checked for having become unshared, and not just the recent ones.
        """
        with self._locked():
            if not self._count_unshared(check_all) and not check_all:
                return
            newest = itertools.islice(reversed(self._resident), self._limits.min_resident)
            capacity = max(self._limits.budget, sum(entry.size for entry in newest))
            for entry in self._uncopied.excess(capacity // 2):
                self._start_copy(entry)
            self._evict(capacity)
            self._update_peak()

    def load(self, number: int, backward_pass: int) -> Any:
        """Return the saved tensor with this number on its device, and prefetch those that backward needs next."""
        with self._locked():
            self._count_unshared(check_all=False)
            self._unpacked_in[number], entry = backward_pass, self._entries[number]
            is_missing = entry.is_offloaded and entry.fetch is None
            # Planning a prefetch is slow, so it waits until an eighth of the budget is free.
            budget, resident = self._limits.budget, self._resident.nbytes
            if is_missing or resident > budget or (self._offloaded_count and resident <= budget * 7 // 8):
                self._read_ahead(number, backward_pass)
            self._update_peak()
            self._give_to_backward(entry)
            return entry.content.tensors[number].detach()  # Detaching under the lock marks the storage as shared.

    def release(self, number: int) -> None:
        """Forget a saved tensor. This never blocks, because finalizers call it from any thread at any time."""
        self._released.append(number)
        self._remove_released()

    def retry_after_failure(self) -> None:
        """Offload again after a failed write suspended it."""
        self._has_failed = False

    def _count_unshared(self, check_all: bool) -> bool:
        """Count the storages that only the graph still holds against the budget, and tell whether there were any."""
        unshared = self._shared.take_unshared(check_all)
        for entry in unshared:
            self._resident.add(entry)
            self._uncopied.add(entry)
        return bool(unshared)

    def _read_ahead(self, number: int, backward_pass: int) -> None:
        """Start fetching the tensor with this number and those needed after it, evicting others to make room."""
        wanted, capacity = self._needed_next(number, backward_pass)
        absent = [entry for entry in wanted if entry not in self._resident]
        self._evict(capacity - sum(entry.size for entry in absent), wanted)
        for entry in absent:
            is_due = entry is self._entries[number]
            if is_due or self._resident.nbytes + entry.size <= capacity:
                self._start_fetch(entry, is_due)

    def _needed_next(self, number: int, backward_pass: int) -> tuple[dict[Entry, None], int]:
        """Return the entries that backward needs next and that fit, in order of need, and their capacity in bytes."""
        position = bisect.bisect_left(self._numbers, number)
        siblings = [n for n in self._numbers[position + 1 : position + 1 + _SAME_NODE] if n - number <= _SAME_NODE]
        earlier = reversed(self._numbers[max(position - _LOOK_AHEAD, 0) : position])
        wanted: dict[Entry, None] = {}
        total = 0
        for other in itertools.chain([number], siblings, earlier):
            entry = self._entries[other]
            is_managed = entry.is_offloaded or entry in self._resident
            is_needed = other == number or self._unpacked_in.get(other) != backward_pass
            if is_managed and is_needed and entry not in wanted:
                is_allowed = other == number or len(wanted) < self._limits.min_resident
                if total + entry.size > self._limits.budget and not is_allowed:
                    break
                wanted[entry], total = None, total + entry.size
        return wanted, max(total, self._limits.budget)

    def _start_copy(self, entry: Entry) -> None:
        """Start copying an entry to the tier, unless it has a copy already."""
        self._uncopied.discard(entry)
        if entry.copy is not None or self._has_failed:
            return
        try:
            self.tier.join(entry.streams)  # `payload` may gather on the current stream.
            payload = entry.content.payload()
            entry.copy_bytes = payload.numel()
            # A small view stays on the device as a clone, so that its large storage can still be freed.
            is_small = entry.copy_bytes < self._limits.min_bytes
            entry.copy = DeviceCopy(payload.clone()) if is_small else self.tier.store(payload, entry.streams)
            self.tier.join(entry.streams)
        except OSError as error:
            self._suspend_offloading(error)

    def _evict(self, capacity: int, protected: Container[Entry] = ()) -> None:
        """Free the oldest resident storages until the rest fit in `capacity` bytes, waiting for their copies."""
        if self._has_failed:
            return
        for entry in self._resident.excess(capacity, protected):
            if entry.fetch is not None:  # It was prefetched for a branch that backward did not take.
                entry.fetch.abandon()
                entry.fetch = None
                self._remove_from_budget(entry)
                continue
            self._start_copy(entry)
            if entry.copy is None:
                continue
            try:
                with self._timed_wait():
                    entry.copy.finish()
            except OSError as error:
                self._drop_copy(entry)
                self._suspend_offloading(error)
                continue
            entry.content.free()
            entry.is_offloaded = True
            self._offloaded_count += 1
            self._remove_from_budget(entry)
            self._count_offloaded(entry)

    def _start_fetch(self, entry: Entry, is_due: bool) -> None:
        """Start reading an entry back. A failure raises only if backward needs the entry now."""
        assert entry.copy is not None
        try:
            entry.fetch = entry.copy.fetch()
        except (MemoryError, OSError, RuntimeError):  # A prefetch that runs out of memory is tried again when due.
            if is_due:
                raise
        else:
            self._resident.add(entry)

    def _give_to_backward(self, entry: Entry) -> None:
        """Finish restoring an entry and mark it as shared. Its copy is dropped, because backward may edit it."""
        if entry.fetch is not None:
            try:
                with self._timed_wait():
                    payload = entry.fetch.finish()
                entry.content.restore(payload)
            except BaseException as error:  # The storage is still offloaded, and a later backward may try again.
                entry.fetch.abandon()
                self._remove_from_budget(entry)
                if isinstance(error, OSError):
                    raise RuntimeError(f"An offloaded activation could not be read back: {error}") from error
                raise
            finally:
                entry.fetch = None
            entry.is_offloaded = False
            self._offloaded_count -= 1
        self._drop_copy(entry)
        self._remove_from_budget(entry)
        entry.streams.add(self.tier.current_stream())
        # Another stream may have restored the storage.
        self.tier.join(entry.streams, next(iter(entry.content.tensors.values())))
        self._shared.add(entry)

    def _suspend_offloading(self, error: OSError) -> None:
        """Stop offloading for this step after a failed write, and warn once."""
        if not self._has_failed:
            self._has_failed = True
            message = f"Activations could not be offloaded, so they stay in memory for this step: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _drop_copy(self, entry: Entry) -> None:
        if entry.copy is not None:
            entry.copy.discard()
            entry.copy = None

    def _remove_from_budget(self, entry: Entry) -> None:
        self._resident.discard(entry)
        self._uncopied.discard(entry)

    def _update_peak(self) -> None:
        self._stats.peak_resident_bytes = max(self._stats.peak_resident_bytes, self._resident.nbytes)

    def _count_offloaded(self, entry: Entry) -> None:
        if isinstance(entry.copy, DeviceCopy):
            return
        stats = self._stats
        stats.offloaded_bytes += entry.copy_bytes
        stats.offloaded_tensors += 1
        if entry.kept_bytes:  # The stats may have been reset since the save, so they are clamped at 0.
            stats.kept_bytes = max(stats.kept_bytes - entry.kept_bytes, 0)
            stats.kept_tensors = max(stats.kept_tensors - 1, 0)
            entry.kept_bytes = 0

    @contextmanager
    def _timed_wait(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._stats.wait_seconds += time.perf_counter() - started

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._remove_released()

    def _remove_released(self) -> None:
        """Remove the released tensors if the lock is free. Otherwise the thread that holds it does so afterwards."""
        while self._released and self._lock.acquire(blocking=False):
            try:
                while self._released:
                    self._remove(self._released.popleft())
            finally:
                self._lock.release()

    def _remove(self, number: int) -> None:
        """Remove one saved tensor, and its entry if no other saved tensor shares the storage."""
        entry = self._entries.pop(number)
        del self._numbers[bisect.bisect_left(self._numbers, number)], entry.content.tensors[number]
        self._unpacked_in.pop(number, None)
        if entry.content.tensors:
            return
        if entry.fetch is not None:
            entry.fetch.abandon()
        if entry.is_offloaded:
            self._offloaded_count -= 1
        else:
            self._shared.discard(entry)
        self._drop_copy(entry)
        self._remove_from_budget(entry)
