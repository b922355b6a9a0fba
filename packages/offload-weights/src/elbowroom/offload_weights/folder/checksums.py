"""Checking a folder's files against what was written."""

import zlib
from pathlib import Path
from typing import Any

from ..files import StrPath
from ..layout import Layout
from . import journal
from .entries import file_name, parse_entry
from .index import read_index
from .reading import opened

_CHUNK = 2**22
_MOST_NAMED = 10


def verify_offload_folder(offload_folder: StrPath) -> list[str]:
    """Read every `.dat` file in the index. Any that is missing or has changed is named in a `ValueError`.

    Returns the names that have no checksum: those that accelerate wrote, and safetensors entries.
    """
    folder = Path(offload_folder)
    index, (known, _) = read_index(folder), journal.read(folder)
    unchecked, faults = [], []
    for name, entry in index.items():
        listed = parse_entry(name, entry)
        try:
            found = _record(folder, name, listed) if isinstance(listed, Layout) else None
        except (OSError, ValueError) as error:
            faults.append(str(error))
            continue
        if found is None or name not in known:
            unchecked.append(name)
            continue
        if found not in known[name] and len(faults) < _MOST_NAMED:
            known, _ = journal.read(folder)  # it may have been written again meanwhile
        if found not in known.get(name, ()):
            faults.append(f"{name} does not match its checksum: its file or its entry has changed.")
    if faults:
        raise ValueError(f"{len(faults)} of the tensors in {folder} are damaged. " + " ".join(faults[:_MOST_NAMED]))
    return unchecked


def _record(folder: Path, name: str, listed: Layout) -> dict[str, Any]:
    crc32 = 0
    with opened(folder / file_name(name), listed) as (file, layout):
        while layout.nbytes and (chunk := file.read(min(_CHUNK, layout.nbytes))):
            crc32 = zlib.crc32(chunk, crc32)
    return journal.record(name, layout, crc32)
