"""Records from JSONL, JSON, CSV and Parquet files, each with its place in the file."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ..types import InputError

Records = Iterator[tuple[str, Any]]  # ("data.csv, line 3", record)

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20  # above a table's header
_SPACE = re.compile(r"[\s\ufeff]*")


def read_records(path: Path, prompt_columns: Collection[str]) -> Records:
    """`prompt_columns` are in lower case. A table's header is the first row that has one of them."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path}: data files must end in one of {', '.join(_READERS)}.")
    return reader(path, prompt_columns)


def is_data_file(name: str) -> bool:
    return Path(name).suffix.lower() in _READERS


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Every line ends in a plain newline."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text[:100]:
        raise InputError(f"{path}, line 1: this is not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")


def _json_records(path: Path, _: Collection[str]) -> Records:
    """One array of objects, or objects one after another. Either ending is used for either."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def after_space(index: int) -> int:
        return _SPACE.match(text, index).end()  # type: ignore[union-attr]

    at, counted, line = after_space(0), 0, 1
    in_array = text.startswith("[", at)
    at = after_space(at + in_array)
    while at < len(text) and not (in_array and text[at] == "]"):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: this row is not valid JSON: {error}.") from None
        yield f"{path}, line {line}", record
        at = after_space(at)
        if in_array and text.startswith(",", at):
            at = after_space(at + 1)
    if in_array and text[at:].strip() != "]":
        problem = "there is more after the array" if at < len(text) else "the array is never closed"
        raise InputError(f"{path}, line {line + text.count(chr(10), counted, at)}: {problem}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} appears twice")
        record[key] = value
    return record


def _table_records(path: Path, prompt_columns: Collection[str]) -> Records:
    text = read_text(path)
    previous_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        header, rows, delimiter = _find_header(path, text, prompt_columns)
        numbered_rows = list(rows)
    finally:
        csv.field_size_limit(previous_limit)

    named = [name for name in header if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise InputError(f"{path}: the header has the column {repeated[0]!r} twice.")
    width = max(index for index, name in enumerate(header, 1) if name)
    for line, cells in numbered_rows:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            hint = f" Put quotes around text that holds a {delimiter!r}." if len(cells) > width else ""
            raise InputError(f"{path}, line {line}: {len(cells)} cells, where the header has {width}.{hint}")
        if list(map(_as_name, cells[:width])) != list(map(_as_name, header[:width])):  # joined files repeat it
            yield (
                f"{path}, line {line}",
                {name: cell or None for name, cell in zip(header, cells, strict=False) if name},
            )


def _find_header(
    path: Path, text: str, prompt_columns: Collection[str]
) -> tuple[list[str], Iterator[tuple[int, list[str]]], str]:
    """The header, the rows below it, and the delimiter: the one that splits the earliest header the most."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        delimiters = declared[1]
    found = []
    for delimiter in delimiters:
        above: list[int] = []  # how many cells each row above has filled
        previous_line = 0
        for line, cells in _rows(path, text, delimiter, strict=False):
            filled = sum(bool(cell.strip()) for cell in cells)
            # A title is narrower than the table, or set off by a blank line. Other rows are the table itself.
            under_title = above == [1] or max(above, default=0) < filled or line > previous_line + 1
            if under_title and any(_as_name(cell) in prompt_columns for cell in cells):
                found.append((line, [cell.strip() for cell in cells], delimiter))
                break
            if line > _MOST_TITLE_ROWS:
                break
            above.append(filled)
            previous_line = line + sum(cell.count("\n") for cell in cells)
    if not text.strip():
        raise InputError(f"{path} has no rows.")
    if not found:
        first_line = text.lstrip().partition("\n")[0][:100]
        raise InputError(
            f"{path}, line 1: there is no `{next(iter(prompt_columns))}` column in {first_line!r}. "
            "Name the column with --prompt-column."
        )
    start, header, delimiter = min(found, key=lambda candidate: (candidate[0], -len(candidate[1])))
    # "a, b" in the header says that the space belongs to the delimiter.
    spaced = f"{delimiter} " in text.split("\n", start)[start - 1]
    below = "\n" * start + "".join(text.split("\n", start)[start:])
    return header, _rows(path, below, delimiter, strict=True, skipinitialspace=spaced), delimiter


def _as_name(cell: str) -> str:
    return cell.strip().lstrip("\ufeff").strip('"').lower()


def _rows(path: Path, text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: the quotes do not pair up ({error}).") from None


def _parquet_records(path: Path, _: Collection[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            records = pyarrow.parquet.ParquetFile(file).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: this cannot be read as Parquet: {error}") from None
    return ((f"{path}, row {number}", record) for number, record in enumerate(records, 1))


_READERS: dict[str, Callable[[Path, Collection[str]], Records]] = {
    ".jsonl": _json_records,
    ".ndjson": _json_records,
    ".json": _json_records,
    ".csv": _table_records,
    ".tsv": _table_records,
    ".parquet": _parquet_records,
}
