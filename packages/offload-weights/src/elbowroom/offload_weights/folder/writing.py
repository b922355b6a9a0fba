"""Writing tensors to `.dat` files."""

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

from ..files import FileIdentity, StrPath, file_identity, write_all
from ..layout import Layout, memory_of, to_host_contiguous
from . import journal
from .atomic import draft_path, locked
from .entries import file_name
from .index import INDEX, read_index, save_offload_index
from .versions import record_rewrite


class Written(NamedTuple):
    """A `.dat` file as this process wrote it."""

    path: Path
    identity: FileIdentity
    crc32: int


def offload_weight(
    weight: Tensor, weight_name: str, offload_folder: StrPath, index: dict[str, Any] | None = None
) -> dict[str, Any] | None:
    """Write one tensor to `<weight_name>.dat` atomically. Call `save_offload_index` afterwards to store its entry.

    Args:
        weight: A dense tensor of any shape, on any device.
        weight_name: The tensor's name. It must be usable as a file name of at most 251 bytes.
        offload_folder: The folder. It is created if necessary.
        index: A dictionary that receives the tensor's entry.

    Returns:
        `index`, or None if none was given.

    Raises:
        TypeError: If `weight` is not a tensor, or is sparse, quantized, nested or a subclass with no plain bytes.
        ValueError: If the name is invalid, or `weight` is on the meta device.
        OSError: If the file cannot be written.
    """
    _check(weight_name, weight)
    folder = Path(offload_folder)
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder, weight_name, weight, None)
    if index is not None:
        index[weight_name] = Layout.of(weight).entry()
    return index


def offload_state_dict(save_dir: StrPath, state_dict: Mapping[str, Tensor]) -> None:
    """Write every tensor of a state dict to a separate `.dat` file, and then add them all to the folder's index.

    Args:
        save_dir: The folder. It is created if necessary.
        state_dict: Dense tensors by name, on any device.

    Raises:
        TypeError: If a value is not a tensor, or is sparse, quantized, nested or a subclass with no plain bytes.
        ValueError: If a name is invalid, a tensor is on the meta device, or the existing index is damaged.
        OSError: If a file cannot be written.
    """
    write_tensors(Path(save_dir), state_dict, link_ties=False)


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], link_ties: bool) -> dict[str, Written]:
    """Write tensors and then the index. With `link_ties`, names for the same tensor become hard links to one file."""
    for name in tensors:
        file_name(name)
        if isinstance(tensors, dict):  # Other mappings may read a file on every lookup.
            _check(name, tensors[name])
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / INDEX).exists():
        read_index(folder)  # A damaged index must raise before any file changes.
    written: dict[str, Written] = {}
    by_tie: dict[Hashable, Written] = {}
    index = {}
    for name, tensor in tensors.items():
        _check(name, tensor)
        tie = id(tensor) if link_ties else name
        written[name] = by_tie[tie] = _write(folder, name, tensor, by_tie.get(tie))
        index[name] = Layout.of(tensor).entry()
    save_offload_index(index, folder)
    return written


def _check(name: str, tensor: object) -> None:
    """Raise unless `tensor` can be stored under `name`."""
    file_name(name)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, and only tensors can be offloaded.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values to offload.")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is sparse, quantized or nested, so it has no plain byte layout.")


def _write(folder: Path, name: str, tensor: Tensor, tied: Written | None) -> Written:
    """Replace one tensor's file atomically and record its checksum. Link to a `tied` tensor's file if possible."""
    path, layout = folder / file_name(name), Layout.of(tensor)
    try:
        with draft_path(folder) as draft:
            crc32 = tied.crc32 if tied and _link(tied, draft) else _write_bytes(draft, tensor)
            written = Written(path, file_identity(draft), crc32)
            with locked(folder):
                journal.append(folder, journal.record(name, layout, crc32))
                record_rewrite(path, written.identity, layout)
                draft.replace(path)
    except TypeError as error:
        raise TypeError(f"{name} cannot be offloaded: {error}.") from None
    except OSError as error:
        raise OSError(error.errno, f"{name} could not be offloaded: {error.strerror or error}", str(path)) from error
    return written


def _link(tied: Written, draft: Path) -> bool:
    """Make `draft` a read-only hard link to a tied tensor's file, and tell whether that worked."""
    with contextlib.suppress(OSError):  # Not every file system has hard links.
        draft.hardlink_to(tied.path)
        if file_identity(draft) == tied.identity:  # Otherwise another writer has replaced the file.
            if os.name == "posix":  # accelerate writes in place, which would change both tensors.
                draft.chmod(draft.stat().st_mode & 0o555)
            return True
        draft.unlink()
    return False


def _write_bytes(draft: Path, tensor: Tensor) -> int:
    """Write a tensor's bytes to a new file, and return their CRC-32."""
    values = to_host_contiguous(tensor)
    data = memory_of(values)
    with FileIO(draft, "x") as file:
        write_all(file, data or memoryview(b"\0"))  # accelerate cannot map an empty file.
    with contextlib.suppress(OSError):  # Inodes are reused, so the time must be finer than the kernel's.
        os.utime(draft, ns=(time.time_ns(),) * 2)
    return zlib.crc32(data)
