"""Choosing the reader for a data file by its suffix."""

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
    """A data file on disk, with its format."""

    path: Path
    name: str  # Errors use this name. For an extracted file, it is the archive's name.
    suffix: str  # This selects the reader.
    is_in_folder: bool = False

    def records(self, prompt_columns: Collection[str]) -> Iterator[Record]:
        """Read the file's records. A table's header is its first row with one of the lower-case `prompt_columns`."""
        if (reader := _READERS.get(self.suffix.lower())) is None:
            raise InputError(f"{self.name}: data files must end in one of {', '.join(_READERS)}.")
        if reader is table_records:
            return table_records(self.path, self.name, prompt_columns, pads=self.is_in_folder)
        return reader(self.path, self.name, prompt_columns)


def is_data_file(name: str) -> bool:
    return Path(name).suffix.lower() in _READERS
