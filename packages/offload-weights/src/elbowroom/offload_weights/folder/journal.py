"""`checksums.jsonl`: a line for each write, so that a write takes no longer as the folder grows."""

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
_KEPT = 2  # a line is written before its file is put in place, so after a crash the one before it holds


def record(name: str, layout: Layout, crc32: int) -> dict[str, Any]:
    return {"name": name, **layout.entry(), "crc32": crc32}


def append(folder: Path, line: dict[str, Any]) -> None:
    """With the folder locked. The break comes first, so that a torn line spoils no other."""
    guards = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
    with FileIO(folder / JOURNAL, "a", opener=lambda name, flags: os.open(name, flags | guards, 0o666)) as file:
        write_all(file, memoryview(f"\n{json.dumps(line)}".encode()))


def read(folder: Path) -> tuple[dict[str, list[dict[str, Any]]], int]:
    """The latest lines for each name, and the count of all lines."""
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
    """With the folder locked."""
    latest, count = read(folder)
    if count > 2 * _KEPT * len(latest):
        replace_text(folder / JOURNAL, "\n".join(json.dumps(line) for own in latest.values() for line in own))
