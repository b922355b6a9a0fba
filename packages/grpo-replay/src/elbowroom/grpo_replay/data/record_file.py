"""Records in one file, where any of them can be read without the others.

The file has the records, then the start of each, then their count. A record is two sizes, its place and its data.
"""

import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

from .records import Record

_NUMBER, _SIZES = struct.Struct("<Q"), struct.Struct("<II")


def write_records(records: Iterable[Record], file: IO[bytes]) -> None:
    with tempfile.TemporaryFile() as starts:
        start = 0
        for where, data in records:
            place = where.encode(errors="backslashreplace")
            starts.write(_NUMBER.pack(start))
            start += file.write(_SIZES.pack(len(place), len(data)) + place) + file.write(data)
        count = starts.tell() // _NUMBER.size
        starts.seek(0)
        shutil.copyfileobj(starts, file)
    file.write(_NUMBER.pack(count))


class RecordFile:
    """Takes over a file that `write_records` has filled. It is read and not mapped, so it adds nothing to the RSS."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        end = file.seek(0, 2) - _NUMBER.size
        self._count = self._number_at(end)
        self._starts = end - self._count * _NUMBER.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Record:
        return self._record_at(self._number_at(self._starts + index * _NUMBER.size))

    def __iter__(self) -> Iterator[Record]:
        start = 0
        while start < self._starts:
            record = self._record_at(start)
            start = self._file.tell()
            yield record

    def _record_at(self, start: int) -> Record:
        self._file.seek(start)
        place, data = map(self._file.read, _SIZES.unpack(self._file.read(_SIZES.size)))
        return Record(place.decode(), data)

    def _number_at(self, start: int) -> int:
        self._file.seek(start)
        return int(_NUMBER.unpack(self._file.read(_NUMBER.size))[0])
