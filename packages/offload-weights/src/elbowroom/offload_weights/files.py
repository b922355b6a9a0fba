"""Reading files that may be damaged or hostile."""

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
Identity = tuple[int, int, int]

LARGEST_JSON = 100 * 2**20  # safetensors' own limit for a header


def open_regular(path: StrPath) -> FileIO:
    """Opening a pipe would wait for ever, and a device may have no end."""
    file = FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise ValueError(f"{path} is not a regular file.")
    return file


def identity(file: StrPath | int) -> Identity:
    """Differs once the file has been replaced or written to."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_json(path: Path) -> dict[str, Any]:
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > LARGEST_JSON:
            raise ValueError(f"{path} has {size:,} bytes, and the limit is {LARGEST_JSON:,}.")
        return json_object(file.readall(), path)


def json_object(text: bytes, where: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{where} must hold a JSON object, and holds a {type(content).__name__}.")
    return content


def read_tensor(file: FileIO, start: int, layout: Layout) -> Tensor:
    """Into memory of its own."""
    tensor = torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
    rest = memory_of(tensor)
    file.seek(start)
    while rest:
        if not (count := file.readinto(rest)):
            raise ValueError(f"{file.name} was cut short while it was being read.")
        rest = rest[count:]
    return tensor


def write_all(file: FileIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]
