"""A parser for safetensors headers. The safetensors library does not expose where each tensor lies in the file."""

import os
from io import FileIO
from typing import Any, NamedTuple

from .files import MAX_JSON_BYTES, json_object
from .layout import DTYPES, Layout

_NAMES = {
    **{"BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64"},
    **{f"{sign}{bits}": f"{word}{bits}" for sign, word in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": "float4_e2m1fn_x2"},
}
_DTYPES = {code: DTYPES[name] for code, name in _NAMES.items()}
_LENGTH = 8  # The file starts with the header's length in this many bytes.


class TensorLocation(NamedTuple):
    """A tensor's layout and position in a safetensors file."""

    layout: Layout
    start: int  # This is a byte offset in the file.


def read_header(file: FileIO) -> dict[str, TensorLocation]:
    """Return every tensor's location by name. A damaged header raises a `ValueError` that names the fault."""
    size, prefix = os.fstat(file.fileno()).st_size, file.read(_LENGTH)
    length = int.from_bytes(prefix, "little")
    if length > min(size - _LENGTH, MAX_JSON_BYTES):
        fault = "a Git LFS pointer. Run `git lfs pull`" if prefix == b"version " else "truncated, or not safetensors"
        raise ValueError(f"{file.name} is {fault}.")
    header = json_object(file.read(length), f"The header of {file.name}")
    header.pop("__metadata__", None)
    locations = {}
    for name, entry in header.items():
        try:
            locations[name] = _locate(entry, _LENGTH + length, size)
        except ValueError as error:
            raise ValueError(f"{name} in {file.name}: {error}.") from None
    end, previous = 0, None
    for name, (layout, start) in sorted(locations.items(), key=lambda item: (item[1].start, item[1].layout.nbytes)):
        if start < end:
            raise ValueError(f"{name} in {file.name}: its bytes overlap those of {previous}.")
        end, previous = start + layout.nbytes, name
    return locations


def _locate(entry: Any, base: int, size: int) -> TensorLocation:
    """Check one header entry, given that the data starts at byte `base` of a file of `size` bytes."""
    if not isinstance(entry, dict):
        raise ValueError("its entry is not a JSON object")
    layout = Layout.checked(entry.get("dtype"), entry.get("shape"), _DTYPES)
    if entry["dtype"] == "F4" and layout.shape:  # The file counts 4-bit values, and torch counts pairs of them.
        layout = Layout(layout.dtype, (*layout.shape[:-1], layout.shape[-1] // 2))
    offsets: Any = entry.get("data_offsets")
    is_pair = isinstance(offsets, list) and len(offsets) == 2 and all(type(n) is int and n >= 0 for n in offsets)
    if not is_pair or offsets[1] - offsets[0] != layout.nbytes:
        raise ValueError(f"its offsets do not span the {layout.nbytes:,} bytes of {layout}")
    start = base + offsets[0]
    if start + layout.nbytes > size:
        raise ValueError(f"it ends at byte {start + layout.nbytes:,}, and the file has {size:,}")
    return TensorLocation(layout, start)
