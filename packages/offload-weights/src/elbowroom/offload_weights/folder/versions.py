"""The `<name>.ver` file, which records the dtype and shape of a `.dat` file that was written more than once.

A `.dat` file and the index cannot be replaced in one step. The `.ver` file is written first, and lists the layouts of
the old file and the new one by file identity. So a reader interprets either file correctly, even with a stale entry.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from ..files import FileIdentity, file_identity, read_json
from ..layout import Layout
from .atomic import replace_text


def recorded_layout(path: Path, identity: FileIdentity) -> Layout | None:
    """Return the recorded layout of this version of a file, or None if the index has to be trusted.

    There is no record if the file was written only once, was written by another tool, or was copied with its folder.
    """
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        entry = read_json(_version_path(path))[_key(identity)]
        return Layout.checked(entry["dtype"], entry["shape"])
    return None


def record_rewrite(path: Path, new: FileIdentity, layout: Layout) -> None:
    """Record the layouts of `path` and of the file that is about to replace it. The folder must be locked."""
    try:
        old = file_identity(path)
    except FileNotFoundError:
        return
    versions: dict[str, Any] = {_key(new): layout.entry()}
    if earlier := recorded_layout(path, old):
        versions[_key(old)] = earlier.entry()
    replace_text(_version_path(path), json.dumps(versions))


def _version_path(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".dat") + ".ver")


def _key(file: FileIdentity) -> str:
    return "-".join(map(str, file))
