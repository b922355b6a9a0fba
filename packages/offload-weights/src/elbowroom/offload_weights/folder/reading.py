"""Reading tensors from `.dat` files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import StrPath, file_identity, open_regular, read_tensor
from ..layout import Layout
from .entries import SUFFIX, parse_layout
from .versions import recorded_layout


def load_offloaded_weight(weight_file: StrPath, weight_info: Mapping[str, Any]) -> Tensor:
    """Read one tensor from its `.dat` file.

    Args:
        weight_file: The path of the `.dat` file.
        weight_info: The tensor's entry in the index, with "dtype" and "shape".

    Returns:
        A CPU tensor with the stored dtype and shape. It is a copy, so editing it does not change the file.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If the entry is damaged, or the file is not a regular file of the right size.
    """
    path = Path(weight_file)
    with open_dat(path, parse_layout(path.name.removesuffix(SUFFIX), weight_info)) as (file, layout):
        return read_tensor(file, 0, layout)


@contextmanager
def open_dat(path: Path, listed: Layout) -> Iterator[tuple[FileIO, Layout]]:
    """Open a `.dat` file, check its size, and yield it with the layout that it was written with.

    That is the layout in the `.ver` file if there is one for this version of the file, and otherwise `listed`.
    """
    name = path.name.removesuffix(SUFFIX)
    while True:
        try:
            file = open_regular(path)
        except FileNotFoundError:
            raise FileNotFoundError(f"{name} is in the index, but its file {path} is missing.") from None
        with file:
            _, size, _ = identity = file_identity(file.fileno())
            layout = recorded_layout(path, identity)
            if layout is None and file_identity(path) != identity:
                continue  # The file was replaced after it was opened, so the `.ver` file may no longer list it.
            layout = layout or listed
            if size != layout.nbytes and (size, layout.nbytes) != (1, 0):
                raise ValueError(f"{name} is {layout}, which takes {layout.nbytes} bytes, but {path} has {size}.")
            yield file, layout
            return
