"""Loading validated rows for the command line from a file, a folder or the Hub. Large data stays on disk."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.limits import TOO_DEEP, check_columns
from ..errors import InputError
from .cache import SMALL_DATA, cached_file, file_versions
from .folders import SplitFiles, load_split, text_files_in
from .formats import DataFile, is_data_file
from .mapped import without_resident_pages
from .pictures import image_blocks
from .records import Record, RecordFile, write_records
from .rows import EMPTY_CHAT, check_row

_FEW_ROWS = 10_000  # Up to this many rows are held in a list, if they are small.
_CHAT_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class LocatedRow(dict[str, Any]):
    """A row whose `where` names its file and line, for error messages."""

    where: str


@dataclass(frozen=True)
class RowFormat:
    """The command line's options for turning a record into a row."""

    prompt_column: str | None = None
    as_chat: bool = False
    system_prompt: str | None = None
    needs_prompt: bool = True  # An environment may give all of it.
    image_column: str | None = None
    folder: Path = Path()  # The paths of images start here.

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return (self.prompt_column.strip().lower(),) if self.prompt_column else ("prompt", "messages")

    @property
    def header_columns(self) -> tuple[str, ...]:
        """The names of which a table's header has one. If there are none, it is the first row."""
        return self.prompt_columns if self.needs_prompt or self.prompt_column else ()


class FileRows:
    """The rows of large files, read from a copy in the cache. The first run validates the files and makes it."""

    def __init__(self, split: SplitFiles, shape: RowFormat) -> None:
        def checked() -> Iterator[Record]:
            for record in split.records(shape.header_columns):
                self._row(record)  # This validates the record.
                yield record

        self._shape, paths = shape, [file.path.resolve() for file in split.files]
        subject, versions = (split, paths, shape.header_columns), file_versions(paths)
        self._records = RecordFile(cached_file(subject, versions, lambda file: write_records(checked(), file)))
        self.cache_version = subject, versions, shape

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> LocatedRow:
        return self._row(self._records[range(len(self))[index]])

    def __iter__(self) -> Iterator[LocatedRow]:
        return map(self._row, self._records)

    def _row(self, record: Record) -> LocatedRow:
        return _row(record.values(), record.where, self._shape)


class DatasetRows:
    """The rows of a `datasets` data set, validated as they are read."""

    def __init__(self, dataset: Any, name: str, shape: RowFormat) -> None:
        self._dataset, self._name, self._shape = without_resident_pages(dataset), name, shape
        version = getattr(self._dataset, "cache_version", None)
        self.cache_version = version and (version, shape)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> LocatedRow:
        return self._row(index, self._dataset[index])

    def __iter__(self) -> Iterator[LocatedRow]:
        return (self._row(index, values) for index, values in enumerate(self._dataset))

    def _row(self, index: int, values: Any) -> LocatedRow:
        return _row(values, f"{self._name}, row {index + 1}", self._shape)


Rows = Sequence[LocatedRow] | FileRows | DatasetRows


def load_rows(source: str, shape: RowFormat, split: str = "train", config: str | None = None) -> Rows:
    """Load the rows of a file, a folder or a Hub data set. `split` and `config` apply to the last two."""
    path, files = Path(source).expanduser(), None
    if path.exists():
        shape = replace(shape, folder=(path if path.is_dir() else path.parent).absolute())
    if path.is_file():
        files = SplitFiles("train", {"train": [DataFile(path, str(path), path.suffix)]})
    elif path.is_dir():
        files = text_files_in(path, split, config)
    elif is_data_file(source) or source.startswith((".", "/", "~")):
        raise InputError(f"There is no file {source}.")

    rows: Rows
    if files is None:
        dataset = load_split(name := str(path) if path.is_dir() else source, split, config)
        rows = DatasetRows(dataset, f"{name} ({split})", shape)
        rows = list(rows) if len(rows) <= _FEW_ROWS and dataset.data.nbytes <= SMALL_DATA else rows
    else:
        small = _small_rows(files, shape)
        rows = FileRows(files, shape) if small is None else small
    if not len(rows):
        raise InputError(f"{source} has no rows.")
    if shape.image_column and not any(row["images"] for row in rows):
        raise InputError(f"{source} has no image in a column `{shape.image_column}`.")
    return rows


def _small_rows(split: SplitFiles, shape: RowFormat) -> list[LocatedRow] | None:
    """Return all rows, or None if they are too large to hold. File size cannot tell, as Parquet is compressed."""
    rows, size = [], 0
    for record in split.records(shape.header_columns):
        rows.append(_row(record.values(), record.where, shape))
        if (size := size + len(record.data)) > SMALL_DATA or len(rows) > _FEW_ROWS:
            return None
    return rows


def _row(record: Any, where: str, shape: RowFormat) -> LocatedRow:
    """Validate a record, and return it as a row with its prompt under "prompt"."""
    if not isinstance(record, Mapping):
        raise InputError(f"{where}: a row must be an object with a prompt, not {type(record).__name__}.")
    check_columns(len(record), where)
    # A reward may ask for a column by its original name or by its lower-case name.
    row = LocatedRow({name.strip().lower(): value for name, value in record.items()})
    row.update(record)
    column = next((name for name in shape.prompt_columns if name in row), None)
    if column is None and not (shape.needs_prompt or shape.prompt_column):
        row[column := "prompt"] = EMPTY_CHAT
    if column is None:
        raise InputError(
            f"{where}: there is no `{shape.prompt_columns[0]}` among the columns {list(record)!s:.500}. "
            "Name the column with --prompt-column."
        )
    spellings = [name for name in record if name.strip().lower() == column]
    if len(spellings) > 1:
        raise InputError(f"{where}: {spellings} could each be the prompt. Remove all but one.")
    prompt = _messages_from_text(row[column], where)
    for name in {column, *spellings}:
        del row[name]
    row["prompt"] = prompt
    check_row(row, where)

    if isinstance(prompt, str) and (shape.as_chat or shape.system_prompt):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list):
        if prompt[-1]["role"] == "assistant":
            raise InputError(f"{where}: the chat ends with the assistant's turn, which the model is to write.")
        if shape.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": shape.system_prompt}, *prompt]
        for block in (block for block in image_blocks(prompt) if isinstance(block, dict)):
            block.update({key: _in_folder(block[key], shape.folder) for key in ("image", "path") if key in block})
    if shape.image_column:
        row["images"] = _image_paths(row, shape.image_column, shape.folder)
    elif isinstance(row.get("images"), list):
        row["images"] = [_in_folder(source, shape.folder) for source in row["images"]]
    row["prompt"], row.where = prompt, where
    return row


def _image_paths(row: LocatedRow, column: str, folder: Path) -> list[Any]:
    """Return the images in a row's cell, which may be empty. A table's cell holds a list as JSON."""
    value = row.get(column.strip().lower())
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # A file's name may start with a bracket too.
            value = json.loads(value)
    values = value if isinstance(value, list) else [value]
    return [_in_folder(item, folder) for item in values if item is not None and item != ""]


def _in_folder(source: Any, folder: Path) -> Any:
    """Resolve an image's path. Any other form of an image stays as it is."""
    is_path = isinstance(source, str) and not source.startswith(("data:", "http://", "https://"))
    return str(folder / Path(source.strip()).expanduser()) if is_path else source


def _messages_from_text(prompt: Any, where: str) -> Any:
    """Parse a prompt that is a chat written as JSON, which is the only way that a table's cell can hold one."""
    if not isinstance(prompt, str) or not _CHAT_OPENING.match(prompt):
        return prompt
    try:
        return json.loads(prompt)
    except RecursionError:
        raise InputError(f"{where}: {TOO_DEEP}.") from None
    except ValueError as error:
        raise InputError(f"{where}: the prompt looks like chat messages, but is not valid JSON: {error}.") from None
