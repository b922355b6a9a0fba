"""The scheduler's record of where each storage is. No routine operation here gets slower as the graph grows."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from .saved import SavedStorage
from .tiers.interface import Fetch, StoredCopy

# A shared storage is usually released within a few operations. So every check covers the recent ones, and a few others.
_RECENT, _OLDER_PER_CHECK = 16, 4


@dataclass(eq=False)
class Entry:
    """The state of one storage: shared with code outside the graph, resident on the device, or offloaded.

    A resident storage may already have a `copy` in the tier. An offloaded one has a `fetch` while it is read back.
    """

    content: SavedStorage
    kept_bytes: int  # These count as `Stats.kept_bytes` until the storage is first offloaded.
    streams: set[Any] = field(default_factory=set)  # These streams have used the storage.
    copy: StoredCopy | None = None
    copy_bytes: int = 0
    fetch: Fetch | None = None
    is_offloaded: bool = False

    @property
    def size(self) -> int:
        return self.content.nbytes


class SharedStorages:
    """The storages that something besides the graph still refers to, so that offloading them would free nothing."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, Entry] = OrderedDict()  # The keys are storage ids.
        self._recent: deque[int] = deque(maxlen=_RECENT)

    def get(self, key: int) -> Entry | None:
        return self._entries.get(key)

    def add(self, entry: Entry) -> None:
        self._entries[entry.content.key] = entry
        self._recent.append(entry.content.key)

    def discard(self, entry: Entry) -> None:
        self._entries.pop(entry.content.key, None)

    def take_unshared(self, check_all: bool) -> list[Entry]:
        """Remove and return the entries that only the graph refers to now, in the order of their last save."""
        older = list(itertools.islice(self._entries, None if check_all else _OLDER_PER_CHECK))
        unshared = []
        for key in dict.fromkeys([*older, *self._recent]):
            if (entry := self._entries.get(key)) is not None and entry.content.is_unshared():
                unshared.append(self._entries.pop(key))
        for key in older:
            if key in self._entries:
                self._entries.move_to_end(key)
        return sorted(unshared, key=lambda entry: next(reversed(entry.content.tensors)))


class EntryQueue:
    """Entries from oldest to newest, with the sum of the sizes that they had when they were added."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._sizes: OrderedDict[Entry, int] = OrderedDict()

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._sizes

    def __reversed__(self) -> Iterator[Entry]:
        return reversed(self._sizes)

    def add(self, entry: Entry) -> None:
        self._sizes[entry] = entry.size
        self.nbytes += entry.size

    def discard(self, entry: Entry) -> None:
        self.nbytes -= self._sizes.pop(entry, 0)

    def excess(self, capacity: int, protected: Container[Entry] = ()) -> list[Entry]:
        """Return the oldest entries that must go for the rest to fit in `capacity` bytes, skipping `protected` ones."""
        overflow, oldest = self.nbytes - capacity, []
        for entry, size in self._sizes.items():
            if overflow <= 0:
                break
            if entry not in protected:
                oldest.append(entry)
                overflow -= size
        return oldest
