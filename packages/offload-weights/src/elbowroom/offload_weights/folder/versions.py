"""`<name>.ver`: the dtype and shape of a `.dat` file that has been written more than once.

The file and the index cannot change in one step. This note is written first, and knows the old file and the new by
their identities. So whichever of them a reader finds, it reads as it was written, even with an entry from before.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from ..files import Identity, identity, read_json
from ..layout import Layout
from .atomic import replace_text


def noted_layout(path: Path, found: Identity) -> Layout | None:
    """None once another tool has written the file, or the folder has been copied. Then the index holds."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        entry = read_json(_note(path))[_key(found)]
        return Layout.checked(entry["dtype"], entry["shape"])
    return None


def note_rewrite(path: Path, new: Identity, layout: Layout) -> None:
    """With the folder locked, before `path` is replaced."""
    try:
        old = identity(path)
    except FileNotFoundError:
        return
    note: dict[str, Any] = {_key(new): layout.entry()}
    if earlier := noted_layout(path, old):
        note[_key(old)] = earlier.entry()
    replace_text(_note(path), json.dumps(note))


def _note(path: Path) -> Path:
    return path.with_name(path.name.removesuffix(".dat") + ".ver")


def _key(file: Identity) -> str:
    return "-".join(map(str, file))
