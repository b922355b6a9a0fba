"""`index.json`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import LARGEST_JSON, StrPath, read_json
from . import journal
from .atomic import draft_in, locked, remove_abandoned_drafts
from .entries import parse_entry

INDEX = "index.json"


def read_index(folder: Path) -> dict[str, Any]:
    index = read_json(folder / INDEX)
    try:
        check_index(index)
    except ValueError as error:
        raise ValueError(f"{folder / INDEX}: {error}") from None
    return index


def check_index(index: Mapping[str, Any]) -> None:
    for name, entry in index.items():
        parse_entry(name, entry)


def save_offload_index(index: Mapping[str, Any] | None, offload_folder: StrPath) -> None:
    """Add these entries to the folder's index. Those of other writers stay."""
    if not index:
        return
    check_index(index)
    folder = Path(offload_folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), draft_in(folder) as draft:
        merged = (read_index(folder) if (folder / INDEX).exists() else {}) | dict(index)
        text = json.dumps(merged, indent=2, default=os.fspath).encode()
        if len(text) > LARGEST_JSON:
            raise ValueError(f"An index of {len(merged):,} entries would pass the limit of {LARGEST_JSON:,} bytes.")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / INDEX)
        journal.compact(folder)
        remove_abandoned_drafts(folder)
