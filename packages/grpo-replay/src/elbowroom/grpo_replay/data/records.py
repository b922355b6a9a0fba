"""Records, which are a file's rows before validation, and the cache file that gives random access to them.

That file holds the records, then the offset of each, then their count. A record is stored as two sizes, its
location and its data.
"""

import json
import shutil
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple, Self

_ARROW_STREAM = b"\xff\xff\xff\xff"  # Arrow's streams start with this, and UTF-8 never has it.
_NUMBER, _SIZES = struct.Struct("<Q"), struct.Struct("<II")


class TypedFloat(float):
    """A JSON number that Python prints differently from the file, such as 3.10. `text` keeps the spelling."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Record(NamedTuple):
    """One serialized row, with its location in the source file."""

    where: str  # An example is "data.csv, line 3".
    data: bytes  # This is JSON, or an Arrow stream of one row for types that JSON lacks.

    def values(self) -> Any:
        """Deserialize the row."""
        if self.data.startswith(_ARROW_STREAM):
            import pyarrow

            return pyarrow.ipc.open_stream(self.data).read_all().to_pylist()[0]
        return _DECODER.decode(self.data.decode())


def json_record(where: str, values: Any) -> Record:
    return Record(where, _ENCODER.encode(values).encode())


def write_records(records: Iterable[Record], file: IO[bytes]) -> None:
    """Write records in the format that `RecordFile` reads. Their offsets wait in a temporary file, not in memory."""
    with tempfile.TemporaryFile() as offsets:
        offset = 0
        for where, data in records:
            location = where.encode(errors="backslashreplace")
            offsets.write(_NUMBER.pack(offset))
            offset += file.write(_SIZES.pack(len(location), len(data)) + location) + file.write(data)
        count = offsets.tell() // _NUMBER.size
        offsets.seek(0)
        shutil.copyfileobj(offsets, file)
    file.write(_NUMBER.pack(count))


class RecordFile:
    """Reads and owns a file from `write_records`. The file is not memory-mapped, so it adds nothing to the RSS."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        end = file.seek(0, 2) - _NUMBER.size
        self._count = self._number_at(end)
        self._index_start = end - self._count * _NUMBER.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Record:
        return self._record_at(self._number_at(self._index_start + index * _NUMBER.size))

    def __iter__(self) -> Iterator[Record]:
        offset = 0
        while offset < self._index_start:
            record = self._record_at(offset)
            offset = self._file.tell()
            yield record

    def _record_at(self, offset: int) -> Record:
        self._file.seek(offset)
        location, data = map(self._file.read, _SIZES.unpack(self._file.read(_SIZES.size)))
        return Record(location.decode(), data)

    def _number_at(self, offset: int) -> int:
        self._file.seek(offset)
        return int(_NUMBER.unpack(self._file.read(_NUMBER.size))[0])


@lru_cache(maxsize=4096)
def _number(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


_DECODER, _ENCODER = json.JSONDecoder(parse_float=_number), json.JSONEncoder(ensure_ascii=False)
