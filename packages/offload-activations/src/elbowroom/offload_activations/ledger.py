"""The scheduler's books: where each storage is. No step here takes longer as a graph grows."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from .saved import SavedStorage
from .tiers.interface import Arrival, Stored

# Others usually let go of a storage within a few operations. The latest are looked at every time, the rest in turns.
_LATEST, _IN_A_TURN = 16, 4


@dataclass(eq=False)
class Entry:
    """A storage is shared with others, resident, or away. A resident one may have a copy, or be on its way back."""

    content: SavedStorage
    kept_bytes: int  # what it adds to the stats' kept bytes, until it first leaves
    streams: set[Any] = field(default_factory=set)  # on which it was in use
    copy: Stored | None = None
    copy_bytes: int = 0
    arrival: Arrival | None = None
    is_away: bool = False

    @property
    def size(self) -> int:
        return self.content.nbytes


class Shared:
    """Storages that something besides the graph refers to."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, Entry] = OrderedDict()  # by storage
        self._latest: deque[int] = deque(maxlen=_LATEST)

    def get(self, key: int) -> Entry | None:
        return self._entries.get(key)

    def note(self, entry: Entry) -> None:
        self._entries[entry.content.key] = entry
        self._latest.append(entry.content.key)

    def discard(self, entry: Entry) -> None:
        self._entries.pop(entry.content.key, None)

    def take_lone(self, thorough: bool) -> list[Entry]:
        """Those that everyone else has let go of."""
        in_turn = list(itertools.islice(self._entries, None if thorough else _IN_A_TURN))
        lone = []
        for key in dict.fromkeys([*in_turn, *self._latest]):
            if (entry := self._entries.get(key)) is not None and entry.content.is_alone():
                lone.append(self._entries.pop(key))
        for key in in_turn:
            if key in self._entries:
                self._entries.move_to_end(key)
        return sorted(lone, key=lambda entry: next(reversed(entry.content.tensors)))


class Queue:
    """Entries, oldest first, and the sum of their sizes when they joined."""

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

    def excess(self, room: int, spared: Container[Entry] = ()) -> list[Entry]:
        """The oldest that must go for the rest to fit."""
        over, found = self.nbytes - room, []
        for entry, size in self._sizes.items():
            if over <= 0:
                break
            if entry not in spared:
                found.append(entry)
                over -= size
        return found
