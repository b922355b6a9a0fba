"""What moves, and when: the same for every tier. It sees sizes and order, and never a tensor's values."""

import bisect
import itertools
import os
import time
import warnings
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

from .ledger import Entry, Queue, Shared
from .saved import SavedStorage
from .stats import Stats
from .tiers.interface import Parked, Tier

_SAME_NODE = 4  # one node's tensors are unpacked in the order of their saving, against the general run
_LOOK_AHEAD = 256  # saved tensors


@dataclass(frozen=True)
class Limits:
    budget: int
    always_allowed: int  # this many of the nearest storages may be on the device, even past the budget
    smallest: int  # bytes that are worth moving

    def room(self, nearest: Iterable[Entry]) -> int:
        return max(self.budget, sum(entry.size for entry in itertools.islice(nearest, self.always_allowed)))


class Scheduler:
    """For one device. Saved tensors are numbered in order, and backward needs them in about the reverse."""

    def __init__(self, tier: Tier, limits: Limits, stats: Stats) -> None:
        self.tier, self._limits, self._stats = tier, limits, stats
        self._count = 0
        self._entries: dict[int, Entry] = {}  # by the number of each live saved tensor
        self._numbers: list[int] = []  # those numbers, in order
        self._unpacked_in: dict[int, int] = {}  # the backward pass that last took each
        self._shared, self._resident = Shared(), Queue()
        self._uncopied = Queue()  # the resident ones whose copy has not been started
        self._away = 0
        self.process = os.getpid()
        self._has_failed = False
        self._lock = Lock()
        self._dead: deque[int] = deque()

    def save(self, tensor: Any, key: int) -> int:
        """`tensor` becomes the scheduler's to empty and refill. Gives its number."""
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
            self._shared.note(entry)
            number = self._count = self._count + 1
            entry.content.tensors[number], self._entries[number] = tensor, entry
            entry.streams.add(self.tier.current_stream())
            self._numbers.append(number)
            return number

    def make_room(self, thorough: bool) -> None:
        """After a saving. The oldest are copied once half the room is full, and let go of only when it all is."""
        with self._locked():
            if not self._claim(thorough) and not thorough:
                return
            room = self._limits.room(reversed(self._resident))
            for entry in self._uncopied.excess(room // 2):
                self._start_copy(entry)
            self._evict(room)
            self._note_peak()

    def bring(self, number: int, backward_pass: int) -> Any:
        """Give this saved tensor back, and start on those that backward needs next."""
        with self._locked():
            self._claim(False)
            self._unpacked_in[number], entry = backward_pass, self._entries[number]
            is_missing = entry.is_away and entry.arrival is None
            # Planning is the cost here, so it waits until an eighth of the budget has been used up.
            budget, resident = self._limits.budget, self._resident.nbytes
            if is_missing or resident > budget or (self._away and resident <= budget * 7 // 8):
                self._read_ahead(number, backward_pass)
            self._note_peak()
            self._hand_over(entry)
            return entry.content.tensors[number].detach()  # made under the lock, so that it is seen to be shared

    def forget(self, number: int) -> None:
        """From a finalizer, so in any thread and at any moment. It never waits."""
        self._dead.append(number)
        self._bury()

    def try_again(self) -> None:
        self._has_failed = False

    def _claim(self, thorough: bool) -> bool:
        """Storages that everyone else has let go of now count against the budget. Says if there were any."""
        lone = self._shared.take_lone(thorough)
        for entry in lone:
            self._resident.add(entry)
            self._uncopied.add(entry)
        return bool(lone)

    def _read_ahead(self, number: int, backward_pass: int) -> None:
        wanted, room = self._needed_next(number, backward_pass)
        absent = [entry for entry in wanted if entry not in self._resident]
        self._evict(room - sum(entry.size for entry in absent), wanted)
        for entry in absent:
            is_due = entry is self._entries[number]
            if is_due or self._resident.nbytes + entry.size <= room:
                self._start_return(entry, is_due)

    def _needed_next(self, number: int, backward_pass: int) -> tuple[dict[Entry, None], int]:
        """As many as fit, in order of need, and the room that they have."""
        place = bisect.bisect_left(self._numbers, number)
        siblings = [n for n in self._numbers[place + 1 : place + 1 + _SAME_NODE] if n - number <= _SAME_NODE]
        earlier = reversed(self._numbers[max(place - _LOOK_AHEAD, 0) : place])
        wanted: dict[Entry, None] = {}
        total = 0
        for other in itertools.chain([number], siblings, earlier):
            entry = self._entries[other]
            is_ours = entry.is_away or entry in self._resident
            if is_ours and entry not in wanted and (other == number or self._unpacked_in.get(other) != backward_pass):
                is_allowed = other == number or len(wanted) < self._limits.always_allowed
                if total + entry.size > self._limits.budget and not is_allowed:
                    break
                wanted[entry], total = None, total + entry.size
        return wanted, max(total, self._limits.budget)

    def _start_copy(self, entry: Entry) -> None:
        self._uncopied.discard(entry)
        if entry.copy is not None or self._has_failed:
            return
        try:
            self.tier.join(entry.streams)  # gathering runs on the current stream
            payload = entry.content.payload()
            entry.copy_bytes = payload.numel()
            is_small = entry.copy_bytes < self._limits.smallest  # a small view: its storage can go, and it can stay
            entry.copy = Parked(payload.clone()) if is_small else self.tier.store(payload, entry.streams)
            self.tier.join(entry.streams)
        except OSError as error:
            self._give_up(error)

    def _evict(self, room: int, spared: Container[Entry] = ()) -> None:
        for entry in () if self._has_failed else self._resident.excess(room, spared):
            if entry.arrival is not None:  # fetched for a branch that backward did not take
                entry.arrival.abandon()
                entry.arrival = None
                self._count_out(entry)
                continue
            self._start_copy(entry)
            if entry.copy is None:
                continue
            try:
                with self._waiting():
                    entry.copy.finish()
            except OSError as error:
                self._drop_copy(entry)
                self._give_up(error)
                continue
            entry.content.vacate()
            entry.is_away, self._away = True, self._away + 1
            self._count_out(entry)
            self._note_offloaded(entry)

    def _start_return(self, entry: Entry, must: bool) -> None:
        assert entry.copy is not None
        try:
            entry.arrival = entry.copy.fetch()
        except (MemoryError, OSError, RuntimeError):  # out of memory, which there may be again by the time it is needed
            if must:
                raise
        else:
            self._resident.add(entry)

    def _hand_over(self, entry: Entry) -> None:
        """Backward shares the storage from now on, and may edit it. So the copy goes."""
        if entry.arrival is not None:
            try:
                with self._waiting():
                    payload = entry.arrival.finish()
                entry.content.refill(payload)
            except BaseException as error:  # it is still away, and a later backward may try again
                entry.arrival.abandon()
                self._count_out(entry)
                if isinstance(error, OSError):
                    raise RuntimeError(f"An offloaded activation could not be read back: {error}") from error
                raise
            finally:
                entry.arrival = None
            entry.is_away, self._away = False, self._away - 1
        self._drop_copy(entry)
        self._count_out(entry)
        entry.streams.add(self.tier.current_stream())
        self.tier.join(entry.streams, next(iter(entry.content.tensors.values())))  # another may have refilled it
        self._shared.note(entry)

    def _give_up(self, error: OSError) -> None:
        if not self._has_failed:
            self._has_failed = True
            message = f"Activations could not be offloaded, so they stay in memory for this step: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _drop_copy(self, entry: Entry) -> None:
        if entry.copy is not None:
            entry.copy.discard()
            entry.copy = None

    def _count_out(self, entry: Entry) -> None:
        self._resident.discard(entry)
        self._uncopied.discard(entry)

    def _note_peak(self) -> None:
        self._stats.peak_resident_bytes = max(self._stats.peak_resident_bytes, self._resident.nbytes)

    def _note_offloaded(self, entry: Entry) -> None:
        if isinstance(entry.copy, Parked):
            return
        stats = self._stats
        stats.offloaded_bytes += entry.copy_bytes
        stats.offloaded_tensors += 1
        if entry.kept_bytes:  # not below 0, as the stats may have been reset since
            stats.kept_bytes, stats.kept_tensors = (
                max(stats.kept_bytes - entry.kept_bytes, 0),
                max(stats.kept_tensors - 1, 0),
            )
            entry.kept_bytes = 0

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._stats.wait_seconds += time.perf_counter() - started

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._bury()

    def _bury(self) -> None:
        """If the lock is taken, whoever holds it comes here next."""
        while self._dead and self._lock.acquire(blocking=False):
            try:
                while self._dead:
                    self._remove(self._dead.popleft())
            finally:
                self._lock.release()

    def _remove(self, number: int) -> None:
        entry = self._entries.pop(number)
        del self._numbers[bisect.bisect_left(self._numbers, number)], entry.content.tensors[number]
        self._unpacked_in.pop(number, None)
        if entry.content.tensors:
            return
        if entry.arrival is not None:
            entry.arrival.abandon()
        if entry.is_away:
            self._away -= 1
        else:
            self._shared.discard(entry)
        self._drop_copy(entry)
        self._count_out(entry)
