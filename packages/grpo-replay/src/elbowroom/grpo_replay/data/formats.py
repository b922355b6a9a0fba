"""Data files, and which reader takes each."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from .json_files import json_records
from .parquet_files import parquet_records
from .records import Record
from .tables import table_records

_READERS: dict[str, Callable[[Path, str, Collection[str]], Iterator[Record]]] = {
    ".jsonl": json_records,
    ".ndjson": json_records,
    ".json": json_records,
    ".csv": table_records,
    ".tsv": table_records,
    ".parquet": parquet_records,
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for errors. For a file that was unpacked, it is the archive's.
    suffix: str  # of its format

    def records(self, prompt_columns: Collection[str]) -> Iterator[Record]:
        """`prompt_columns` are in lower case. A table's header is the first row that has one of them."""
        if (reader := _READERS.get(self.suffix.lower())) is None:
            raise InputError(f"{self.name}: data files must end in one of {', '.join(_READERS)}.")
        return reader(self.path, self.name, prompt_columns)


def is_data_file(name: str) -> bool:
    return Path(name).suffix.lower() in _READERS
