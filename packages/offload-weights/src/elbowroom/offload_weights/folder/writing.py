"""Tensors into `.dat` files."""

import contextlib
import os
import time
import zlib
from collections.abc import Hashable, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..files import Identity, StrPath, identity, write_all
from ..layout import Layout, in_c_order, memory_of
from . import journal
from .atomic import draft_in, locked
from .entries import file_name
from .index import INDEX, read_index, save_offload_index
from .versions import note_rewrite


class Written(NamedTuple):
    path: Path
    identity: Identity
    crc32: int


def offload_weight(
    weight: Tensor, weight_name: str, offload_folder: StrPath, index: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    """Write `<weight_name>.dat`, and add its entry to `index`, which is returned. `save_offload_index` stores that."""
    _check(weight_name, weight)
    folder = Path(offload_folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder, weight_name, weight, None)
    if index is not None:
        index[weight_name] = Layout.of(weight).entry()
    return index


def offload_state_dict(save_dir: StrPath, state_dict: Mapping[str, Tensor]) -> None:
    """Write each tensor to a file of its own, and then the index."""
    write_tensors(Path(save_dir), state_dict, link_ties=False)


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], link_ties: bool) -> dict[str, Written]:
    is_lazy = not isinstance(tensors, dict)  # each look may read a file
    for name in tensors:
        file_name(name) if is_lazy else _check(name, tensors[name])
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / INDEX).exists():
        read_index(folder)  # a damaged one is refused before any file changes
    written: dict[str, Written] = {}
    twins: dict[Hashable, Written] = {}
    index = {}
    for name, tensor in tensors.items():
        _check(name, tensor)
        tie = id(tensor) if link_ties else name
        written[name] = twins[tie] = _write(folder, name, tensor, twins.get(tie))
        index[name] = Layout.of(tensor).entry()
    save_offload_index(index, folder)
    return written


def _check(name: str, tensor: object) -> None:
    file_name(name)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, and only tensors can be offloaded.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to offload.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is sparse, quantized or nested, so it has no plain byte layout.")


def _write(folder: Path, name: str, tensor: Tensor, twin: Written | None) -> Written:
    path, layout = folder / file_name(name), Layout.of(tensor)
    try:
        with draft_in(folder) as draft:
            crc32 = twin.crc32 if twin and _link(twin, draft) else _fill(draft, tensor)
            written = Written(path, identity(draft), crc32)
            with locked(folder):
                journal.append(folder, journal.record(name, layout, crc32))
                note_rewrite(path, written.identity, layout)
                draft.replace(path)
    except TypeError as error:
        raise TypeError(f"{name} cannot be offloaded: {error}.") from None
    except OSError as error:
        raise OSError(error.errno, f"{name} could not be offloaded: {error.strerror or error}", str(path)) from error
    return written


def _link(twin: Written, draft: Path) -> bool:
    with contextlib.suppress(OSError):  # not every file system has hard links
        draft.hardlink_to(twin.path)
        if identity(draft) == twin.identity:  # or another writer has replaced it since
            if os.name == "posix":  # accelerate writes in place, which would change both names
                draft.chmod(draft.stat().st_mode & 0o555)
            return True
        draft.unlink()
    return False


def _fill(draft: Path, tensor: Tensor) -> int:
    values = in_c_order(tensor)
    data = memory_of(values)
    with FileIO(draft, "x") as file:
        write_all(file, data or memoryview(b"\0"))  # accelerate cannot map an empty file
    with contextlib.suppress(OSError):  # finer than the kernel's own stamp, as inode numbers are used again
        os.utime(draft, ns=(time.time_ns(),) * 2)
    return zlib.crc32(data)
