"""Validation of the tensor names and entries in an index."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import torch

from ..layout import Layout

SUFFIX = ".dat"
_LONGEST_NAME = 255 - len(SUFFIX)  # File systems limit a name to 255 bytes.
_brief = reprlib.Repr()
_brief.maxstring = 300


class InSafetensors(NamedTuple):
    """An index entry that points to a tensor in a safetensors file."""

    file: str
    name: str
    dtype: torch.dtype | None  # The tensor is cast to this dtype when it is read.


def file_name(name: object) -> str:
    """Return the name of a tensor's `.dat` file, or raise if the tensor's name cannot be a file name."""
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be text, not {_brief.repr(name)}.")
    has_drive = os.name == "nt" and PureWindowsPath(name).drive
    if not name or has_drive or any(character in name for character in "/\\\0"):
        raise ValueError(f"{_brief.repr(name)} cannot be a tensor's name, as it is not a valid file name.")
    if len(name.encode(errors="replace")) > _LONGEST_NAME:
        raise ValueError(f"{_brief.repr(name)} cannot be a tensor's name, as it is over {_LONGEST_NAME} bytes long.")
    return name + SUFFIX


def parse_entry(name: str, entry: Any) -> Layout | InSafetensors:
    """Validate an index entry. The result is a `Layout` if the tensor is in a `.dat` file."""
    if isinstance(entry, Mapping) and entry.get("safetensors_file") is not None:
        return _in_safetensors(name, entry)
    file_name(name)
    return parse_layout(name, entry)


def parse_layout(name: str, entry: Any) -> Layout:
    """Validate the dtype and shape in the entry for a `.dat` file."""
    try:
        if not isinstance(entry, Mapping):
            raise ValueError(f"it is {reprlib.repr(entry)}, and must give a dtype and a shape")
        return Layout.checked(entry.get("dtype"), entry.get("shape"))
    except ValueError as error:
        raise ValueError(f"The entry for {_brief.repr(name)} is damaged: {error}.") from None


def _in_safetensors(name: str, entry: Mapping[str, Any]) -> InSafetensors:
    """Validate an entry that has a `safetensors_file`."""
    file, stored, cast = entry["safetensors_file"], entry.get("weight_name", name), entry.get("dtype")
    dtype = vars(torch).get(cast) if isinstance(cast, str) else None
    if not isinstance(file, str | os.PathLike) or "\0" in os.fspath(file) or not isinstance(stored, str):
        raise ValueError(f"The entry for {_brief.repr(name)} is damaged: its file or weight name is not usable text.")
    if cast is not None and not isinstance(dtype, torch.dtype):
        raise ValueError(f"The entry for {_brief.repr(name)} is damaged: {reprlib.repr(cast)} is not a dtype.")
    return InSafetensors(os.fspath(file), stored, dtype)
