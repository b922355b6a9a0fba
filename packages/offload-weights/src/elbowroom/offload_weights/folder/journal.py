"""The journal `checksums.jsonl`. Each write appends one line, so writes do not get slower as the folder grows."""

import contextlib
import json
import os
from io import FileIO
from pathlib import Path
from typing import Any

from ..files import open_regular, write_all
from ..layout import Layout
from .atomic import replace_text

JOURNAL = "checksums.jsonl"
_KEPT = 2  # A line is written before its file is replaced, so after a crash the previous line may be the true one.


def record(name: str, layout: Layout, crc32: int) -> dict[str, Any]:
    """Build the journal line for one tensor."""
    return {"name": name, **layout.entry(), "crc32": crc32}


def append(folder: Path, line: dict[str, Any]) -> None:
    """Append a line while the folder is locked. The newline comes first, so a torn line cannot corrupt the next."""
    guards = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    with FileIO(folder / JOURNAL, "a", opener=lambda name, flags: os.open(name, flags | guards, 0o666)) as file:
        write_all(file, memoryview(f"\n{json.dumps(line)}".encode()))


def read(folder: Path) -> tuple[dict[str, list[dict[str, Any]]], int]:
    """Return the latest valid lines for each tensor name, and the total number of lines."""
    lines: list[bytes] = []
    with contextlib.suppress(FileNotFoundError), open_regular(folder / JOURNAL) as file:
        lines = file.readall().splitlines()
    latest: dict[str, list[dict[str, Any]]] = {}
    for text in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            line = json.loads(text)
            latest[line["name"]] = [*latest.get(line["name"], ()), line][-_KEPT:]
    return latest, len(lines)


def compact(folder: Path) -> None:
    """Drop outdated lines once they are the majority. The folder must be locked."""
    latest, count = read(folder)
    if count > 2 * _KEPT * len(latest):
        replace_text(folder / JOURNAL, "\n".join(json.dumps(line) for records in latest.values() for line in records))
