"""Tensors out of `.dat` files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import StrPath, identity, open_regular, read_tensor
from ..layout import Layout
from .entries import SUFFIX, parse_layout
from .versions import noted_layout


def load_offloaded_weight(weight_file: StrPath, weight_info: Mapping[str, Any]) -> Tensor:
    """The tensor in a `.dat` file, given its entry in the index. It is a copy, on the CPU."""
    path = Path(weight_file)
    with opened(path, parse_layout(path.name.removesuffix(SUFFIX), weight_info)) as (file, layout):
        return read_tensor(file, 0, layout)


@contextmanager
def opened(path: Path, listed: Layout) -> Iterator[tuple[FileIO, Layout]]:
    """A file of the right size, and the layout that it was written with."""
    name = path.name.removesuffix(SUFFIX)
    while True:
        try:
            file = open_regular(path)
        except FileNotFoundError:
            raise FileNotFoundError(f"{name} is in the index, but its file {path} is missing.") from None
        with file:
            _, size, _ = found = identity(file.fileno())
            layout = noted_layout(path, found)
            if layout is None and identity(path) != found:
                continue  # replaced since it was opened, so the note may have forgotten it
            layout = layout or listed
            if size != layout.nbytes and (size, layout.nbytes) != (1, 0):
                raise ValueError(f"{name} is {layout}, which takes {layout.nbytes} bytes, but {path} has {size}.")
            yield file, layout
            return
