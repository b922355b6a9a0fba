"""Reading CSV and TSV. The csv module splits the rows, and this module finds the header and reports bad rows."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..config.limits import MAX_ROW_SIZE, TOO_LARGE, check_columns
from ..errors import InputError
from .records import Record, json_record
from .text import text_chunks

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20  # This many title rows may come before a table's header.
_HEAD_CHUNKS = 8  # The header must be within this many chunks.


class _Header(NamedTuple):
    """A table's header row, with its line number and the delimiter that splits it."""

    line: int
    names: list[str]
    delimiter: str


class _Row(NamedTuple):
    """A parsed row, with the number of its first line and its lines as the file has them."""

    line: int
    cells: list[str]
    lines: list[str]


def table_records(path: Path, name: str, prompt_columns: Collection[str], pads: bool = False) -> Iterator[Record]:
    """Yield a table's records. Its header is the first row that has one of the lower-case `prompt_columns`.

    With `pads`, a short row gets empty cells, as `datasets` gives it. Otherwise it is refused.
    """
    chunks, is_tsv = text_chunks(path, name), name.lower().endswith(".tsv")
    head = "".join(islice(chunks, _HEAD_CHUNKS))
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    previous_limit = csv.field_size_limit(MAX_ROW_SIZE)
    try:
        start, names, delimiter = _find_header(head, name, delimiters, prompt_columns)
        _check_names(names, f"{name}, line {start}")
        width = max(index for index, column in enumerate(names, 1) if column)
        repeated = list(map(_as_name, names[:width]))  # Concatenated files repeat their header.
        # "a, b" in the header says that the space belongs to the delimiter.
        spaced = f"{delimiter} " in head.split("\n", start)[start - 1]
        above = start + sum(column.count("\n") for column in names)
        lines = islice(_lines(chain([head], chunks)), above, None)
        has_warned = False
        for row in _rows(lines, name, above + 1, delimiter=delimiter, strict=True, skipinitialspace=spaced):
            where, cells = f"{name}, line {row.line}", row.cells + [""] * (width - len(row.cells) if pads else 0)
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                hint = f" Put quotes around text that holds a {delimiter!r}." if len(cells) > width else ""
                raise InputError(f"{where}: {len(cells)} cells, where the header has {width}.{hint}")
            if (width > 1 or is_tsv) and _could_be_several_rows(row, delimiter):
                ambiguity = f"{where}: a quote joins {len(row.lines)} lines, each of which could be a row."
                # A comma in a cell is common. A tab is not, except in text with indents, blank lines or quotes.
                is_prose = any(line[0] == delimiter or not line.strip() or '""' in line for line in row.lines)
                # A later column may hold a title and then a table, which a writer quotes in just this way.
                if delimiter == "\t" and width > 1 and "\n" in cells[0] and not is_prose:
                    raise InputError(f'{ambiguity} Write a cell such as "a as """a", or save the data as JSONL.')
                if not has_warned:
                    logger.warning("%s They are read as one, and so are others like them.", ambiguity)
                    has_warned = True
            if _as_name(cells[0]) != repeated[0] or list(map(_as_name, cells[:width])) != repeated:
                yield json_record(where, {key: cell or None for key, cell in zip(names, cells, strict=False) if key})
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(head: str, name: str, delimiters: str, prompt_columns: Collection[str]) -> _Header:
    """Find the earliest header in the start of a file, with the delimiter that gives it the most columns."""
    if not head.strip():
        raise InputError(f"{name} has no rows.")
    if declared := re.match(r'"?sep=(.)"?\n', head):  # Excel declares its delimiter in this way.
        delimiters = declared[1]
    found = []
    for delimiter in delimiters:
        above: list[int] = []  # This counts the filled cells of each earlier row.
        previous_line = 0
        for line, cells, lines in _rows(io.StringIO(head), name, 1, delimiter=delimiter):
            filled = sum(bool(cell.strip()) for cell in cells)
            # A title is narrower than the table, or set off by a blank line. Other rows are the table itself.
            under_title = above == [1] or max(above, default=0) < filled or line > previous_line + 1
            if not prompt_columns or (under_title and any(_as_name(cell) in prompt_columns for cell in cells)):
                found.append(_Header(line, [cell.strip() for cell in cells], delimiter))
                break
            if line > _MOST_TITLE_ROWS:
                break
            above.append(filled)
            previous_line = line + len(lines) - 1
    if not found:
        first_line = head.lstrip().partition("\n")[0]
        check_columns(max(first_line.count(delimiter) for delimiter in delimiters), f"{name}, line 1")
        raise InputError(
            f"{name}, line 1: there is no `{next(iter(prompt_columns))}` column in {first_line[:100]!r}. "
            "Name the column with --prompt-column."
        )
    return min(found, key=lambda header: (header.line, -len(header.names)))


def _check_names(names: list[str], where: str) -> None:
    """Refuse a header with too many columns or with a duplicate name."""
    named = [name for name in names if name]
    check_columns(len(named), where)
    name, count = Counter(named).most_common(1)[0]
    if count > 1:
        raise InputError(f"{where}: the header has the column {name[:100]!r} twice.")


def _could_be_several_rows(row: _Row, delimiter: str) -> bool:
    """Return whether each line of a multi-line row would be a valid row if its quotes were plain text.

    Doubled quotes rule that out, because they come from a writer that quotes cells.
    """
    if len(row.lines) < 2 or '""' in row.lines[0] + row.lines[-1]:
        return False
    return all(line.count(delimiter) == len(row.cells) - 1 for line in row.lines if line.strip())


def _as_name(cell: str) -> str:
    return cell.strip().lstrip("\ufeff").strip('"').lower()


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    """Split chunks of text into lines. A line past the size limit is yielded as soon as it exceeds the limit."""
    unfinished: list[str] = []
    for chunk in chunks:
        for part in io.StringIO(chunk):
            unfinished.append(part)
            if part.endswith("\n") or sum(map(len, unfinished)) > MAX_ROW_SIZE:
                line, unfinished = "".join(unfinished), []
                yield line
    yield "".join(unfinished)


def _rows(lines: Iterator[str], name: str, line: int, **dialect: object) -> Iterator[_Row]:
    """Yield the rows that are not blank. `line` is the number of the first of `lines`."""
    row_lines: list[str] = []
    size = 0

    def recorded_lines() -> Iterator[str]:
        nonlocal size
        for text in lines:
            if (size := size + len(text)) > MAX_ROW_SIZE:
                raise InputError(f"{name}, line {line}: {TOO_LARGE}. It may have a quote that is never closed.")
            row_lines.append(text)
            yield text

    try:
        for cells in csv.reader(recorded_lines(), **dialect):  # type: ignore[arg-type]
            if any(cell.strip() for cell in cells):
                yield _Row(line, cells, row_lines)
            line, row_lines, size = line + len(row_lines), [], 0
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: the quotes do not pair up ({error}).") from None
