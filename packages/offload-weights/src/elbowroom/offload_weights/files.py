"""Helpers to read and write files, which may be damaged or untrusted."""

import json
import os
import stat
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .layout import Layout, memory_of

StrPath = str | os.PathLike[str]
FileIdentity = tuple[int, int, int]

MAX_JSON_BYTES = 100 * 2**20  # safetensors has the same limit for its header.


def open_regular(path: StrPath) -> FileIO:
    """Open a regular file for reading. A pipe could block forever, and a device may never end, so both are refused."""
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise ValueError(f"{path} is not a regular file.")
    return file


def file_identity(file: StrPath | int) -> FileIdentity:
    """Return a file's inode, size and modification time, which change when it is replaced or written to."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file of at most `MAX_JSON_BYTES`."""
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_JSON_BYTES:
            raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}.")
        return json_object(file.readall(), path)


def json_object(text: bytes, origin: object) -> dict[str, Any]:
    """Parse a JSON object. Anything else raises a `ValueError` that names `origin`."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{origin} must hold a JSON object, and holds a {type(content).__name__}.")
    return content


def read_tensor(file: FileIO, start: int, layout: Layout) -> Tensor:
    """Read a new CPU tensor with this layout from byte offset `start`."""
    tensor = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
    rest = memory_of(tensor)
    file.seek(start)
    while rest:
        if not (count := file.readinto(rest)):
            raise ValueError(f"{file.name} was cut short while it was being read.")
        rest = rest[count:]
    return tensor


def write_all(file: FileIO, data: memoryview) -> None:
    """Write all of `data`, continuing after short writes."""
    while data:
        data = data[file.write(data) :]
