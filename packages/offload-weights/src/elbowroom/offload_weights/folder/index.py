"""Reading and updating `index.json`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import MAX_JSON_BYTES, StrPath, read_json
from . import journal
from .atomic import draft_path, locked, remove_abandoned_drafts
from .entries import parse_entry

INDEX = "index.json"


def read_index(folder: Path) -> dict[str, Any]:
    """Read and validate a folder's index."""
    index = read_json(folder / INDEX)
    try:
        check_index(index)
    except ValueError as error:
        raise ValueError(f"{folder / INDEX}: {error}") from None
    return index


def check_index(index: Mapping[str, Any]) -> None:
    """Raise if any name or entry of an index is invalid."""
    for name, entry in index.items():
        parse_entry(name, entry)


def save_offload_index(index: Mapping[str, Any] | None, offload_folder: StrPath) -> None:
    """Merge entries into a folder's `index.json` atomically. Entries from other writers are kept.

    Args:
        index: Entries by tensor name, as `offload_weight` makes them. If it is None or empty, nothing is written.
        offload_folder: The folder. It is created if necessary.

    Raises:
        ValueError: If a name, an entry or the existing index is invalid, or the index would exceed 100 MiB.
        TypeError: If a name is not a string.
    """
    if not index:
        return
    check_index(index)
    folder = Path(offload_folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), draft_path(folder) as draft:
        merged = (read_index(folder) if (folder / INDEX).exists() else {}) | dict(index)
        text = json.dumps(merged, indent=2, default=os.fspath).encode()
        if len(text) > MAX_JSON_BYTES:
            raise ValueError(f"An index of {len(merged):,} entries would exceed the limit of {MAX_JSON_BYTES:,} bytes.")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / INDEX)
        journal.compact(folder)
        remove_abandoned_drafts(folder)
