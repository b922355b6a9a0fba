"""Reading and writing safetensors files in pieces. The safetensors library holds a whole file's tensors to write it."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Layout(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFiles:
    """The tensors in a model's folder. Nothing is mapped, as pages that were read would stay in the RSS.

    Attributes:
        layouts: Each tensor's, by name.
    """

    def __init__(self, folder: Path) -> None:
        self.layouts: dict[str, Layout] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in (folder / name for name in shard_names(folder)):
            try:
                with safe_open(path, "pt", backend="pread"), path.open("rb") as file:  # The library checks the header.
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    header.pop("__metadata__", None)
                    for name, entry in header.items():
                        self.layouts[name] = Layout(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
                        self._places[name] = path, file.tell() + entry["data_offsets"][0]
            except (SafetensorError, OSError, KeyError) as error:
                raise InputError(f"{path} cannot be read as a model's weights: {error}") from None

    def add_alias(self, source: str, name: str) -> None:
        self.layouts[name], self._places[name] = self.layouts[source], self._places[source]

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Read a tensor, or some consecutive rows of it."""
        (path, start), (shape, dtype) = self._places[name], self.layouts[name]
        taken = range(shape[0] if shape else 1)[rows]
        values = torch.empty((len(taken), *shape[1:]) if shape else (), dtype=dtype)
        with path.open("rb") as file:
            file.seek(start + taken.start * math.prod(shape[1:]) * dtype.itemsize)
            if file.readinto(_bytes_of(values)) != values.nbytes:
                raise InputError(f"{path} has been cut short while it was read.")
        return values


def shard_names(folder: Path) -> list[str]:
    """Return the names of a model's safetensors files."""
    if (folder / SINGLE).exists():
        return [SINGLE]
    if not (folder / INDEX).exists():
        raise InputError(f"{folder} has no {SINGLE}, whole or in shards. Load the model, and call `save_pretrained`.")
    try:
        return sorted({Path(name).name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{folder / INDEX} is damaged: {error!r}") from None


def write_shards(folder: Path, layouts: dict[str, Layout], pieces: Iterator[tuple[str, Tensor]]) -> None:
    """Write a model's files. `pieces` has the tensors in any order, and the rows of each one in order."""
    shards, size = list[list[str]]([[]]), 0
    for name, layout in layouts.items():
        if size and size + layout.nbytes > _SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += layout.nbytes
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    paths = [folder / name for name in (files if shards[1:] else [SINGLE])]
    places = {name: place for pair in zip(paths, shards, strict=True) for name, place in _start(*pair, layouts)}
    left = {name: layout.nbytes for name, layout in layouts.items()}
    for name, piece in pieces:
        path, end = places[name]
        with path.open("r+b") as file:
            file.seek(end - left[name])
            left[name] -= file.write(_bytes_of(piece.to(layouts[name].dtype).contiguous()))
    assert not any(left.values())
    if shards[1:]:
        total, weight_map = (
            sum(layout.nbytes for layout in layouts.values()),
            {n: p.name for n, (p, _) in places.items()},
        )
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def _start(path: Path, names: Sequence[str], layouts: dict[str, Layout]) -> list[tuple[str, tuple[Path, int]]]:
    """Write a file's header, and return where each tensor's bytes end. The widest come first, so all are aligned."""
    entries, ends, end = {}, {}, 0
    for name in sorted(names, key=lambda name: -layouts[name].dtype.itemsize):
        (shape, dtype), start = layouts[name], end
        ends[name] = end = start + layouts[name].nbytes
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    data_start = path.write_bytes(len(header).to_bytes(8, "little") + header)
    return [(name, (path, data_start + end)) for name, end in ends.items()]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
