"""Verification of a folder's files against their checksums."""

import zlib
from pathlib import Path
from typing import Any

from ..files import StrPath
from ..layout import Layout
from . import journal
from .entries import file_name, parse_entry
from .index import read_index
from .reading import open_dat

_CHUNK = 2**22
_MAX_REPORTED = 10


def verify_offload_folder(offload_folder: StrPath) -> list[str]:
    """Read every `.dat` file in an offload folder's index, and compare it with the checksum from when it was written.

    Args:
        offload_folder: The folder that contains `index.json`.

    Returns:
        The names of the tensors that have no checksum: those that accelerate wrote, and safetensors entries.

    Raises:
        ValueError: If files are missing or have changed, in which case the message names up to ten, or if the index is
            damaged.
        FileNotFoundError: If the folder has no `index.json`.
    """
    folder = Path(offload_folder)
    index, (recorded, _) = read_index(folder), journal.read(folder)
    unchecked, faults = [], []
    for name, entry in index.items():
        listed = parse_entry(name, entry)
        try:
            actual = _checksum_record(folder, name, listed) if isinstance(listed, Layout) else None
        except (OSError, ValueError) as error:
            faults.append(str(error))
            continue
        if actual is None or name not in recorded:
            unchecked.append(name)
            continue
        if actual not in recorded[name] and len(faults) < _MAX_REPORTED:
            recorded, _ = journal.read(folder)  # Another writer may have replaced the file meanwhile.
        if actual not in recorded.get(name, ()):
            faults.append(f"{name} does not match its checksum: its file or its entry has changed.")
    if faults:
        raise ValueError(f"{len(faults)} of the tensors in {folder} are damaged. " + " ".join(faults[:_MAX_REPORTED]))
    return unchecked


def _checksum_record(folder: Path, name: str, listed: Layout) -> dict[str, Any]:
    """Read a tensor's file, and return the journal record that describes its present contents."""
    crc32 = 0
    with open_dat(folder / file_name(name), listed) as (file, layout):
        while layout.nbytes and (chunk := file.read(min(_CHUNK, layout.nbytes))):
            crc32 = zlib.crc32(chunk, crc32)
    return journal.record(name, layout, crc32)
