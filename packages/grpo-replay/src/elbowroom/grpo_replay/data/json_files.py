"""Reading JSON and JSONL. With either suffix, a file may hold one array of objects or a sequence of objects."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.limits import MAX_COLUMNS, MAX_ROW_SIZE, TOO_DEEP, TOO_LARGE, check_columns
from ..errors import InputError
from .records import Record
from .text import text_chunks

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Concatenated files have several byte-order marks.
_SEPARATOR = re.compile(r"\s*[{:,]\s*")
_LONGEST_TOKEN = 16  # An error within this many characters of the buffer's end may come from a truncated token.


def json_records(path: Path, name: str, _: Collection[str]) -> Iterator[Record]:
    """Yield the records of a JSON or JSONL file. Errors call the file `name`."""
    reader = _Reader(text_chunks(path, name), name)
    in_array = reader.consume("[")
    while reader.peek() not in (("", "]") if in_array else ("",)):
        yield reader.record()
        if in_array:
            reader.consume(",")
    if in_array and not reader.consume("]"):
        raise InputError(f"{reader.where}: the array is never closed.")
    if reader.peek():
        raise InputError(f"{reader.where}: there is more after the array.")


class _Reader:
    """An incremental JSON parser. It buffers text from the current value on, and reads more only when needed."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._decoder = json.JSONDecoder(object_pairs_hook=_refuse_duplicate_keys)
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while (found := _NOT_SPACE.search(self._text, self._at)) is None:
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def consume(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def record(self) -> Record:
        """Consume the next JSON value, and return it as a record."""
        while (end := self._end_of_value()) is None:
            pass
        if end - self._at > MAX_ROW_SIZE:
            raise InputError(f"{self.where}: {TOO_LARGE}.")
        record = Record(self.where, self._text[self._at : end].encode())
        self._move_to(end)
        return record

    def _end_of_value(self) -> int | None:
        """Return the index at which the current value ends, or None if more text had to be read first."""
        try:
            return self._decoder.raw_decode(self._text, self._at)[1]
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated string") or error.pos > len(self._text) - _LONGEST_TOKEN
            check_columns(self._count_keys(), self.where)
            if is_cut and self._read_more():
                return None
            line = self._line + self._text.count("\n", self._at, error.pos)
            problem = f"{error.msg.removesuffix(' at')} on line {line}"
        except ValueError as error:
            problem = str(error)
        except RecursionError:
            raise InputError(f"{self.where}: {TOO_DEEP}.") from None
        raise InputError(f"{self.where}: this row is not valid JSON: {problem}.")

    def _count_keys(self) -> int:
        """Count the current object's buffered keys up to the limit. Parsing millions of them would take seconds."""
        at, parsed = self._at, 0
        with suppress(ValueError, RecursionError):
            while parsed <= 2 * MAX_COLUMNS + 1 and (separator := _SEPARATOR.match(self._text, at)):
                at, parsed = self._decoder.raw_decode(self._text, separator.end())[1], parsed + 1
        return parsed // 2

    def _read_more(self) -> bool:
        """Double the buffer, so that a long row is parsed only a few times. Return False at the end of the file."""
        rest, new, size = self._text[self._at :], [], 0
        if len(rest) > MAX_ROW_SIZE:
            raise InputError(f"{self.where}: {TOO_LARGE}.")
        for chunk in self._chunks:
            new.append(chunk)
            size += len(chunk)
            if size > min(len(rest), MAX_ROW_SIZE - len(rest)):
                break
        if size:
            self._text, self._at = "".join([rest, *new]), 0
        return size > 0

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"the key {key[:100]!r} appears twice")
        seen.add(key)
