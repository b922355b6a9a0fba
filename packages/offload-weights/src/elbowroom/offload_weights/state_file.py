"""Saving and loading of state dicts whose tensors are streamed, in `torch.save`'s format, without holding them."""

import os
import pickle
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .files import StrPath, open_regular, write_all
from .folder.atomic import draft_path, remove_abandoned_drafts
from .layout import memory_of
from .private_api import checkpoint_offset, tree_map_only
from .stream.binding import BoundTensor
from .stream.plan import SMALL
from .stream.tensor import StreamedTensor
from .stream.window import Weight, Window
from .tiers.backing import Backing, MappedFile, release_freed_memory
from .tiers.buffer import pieces
from .tiers.source import Run, Source
from .tiers.stores import DiskStore


def save_state(state: Any, path: StrPath) -> None:
    """Save state as `torch.save` does, with at most one streamed tensor in memory at a time.

    The file is replaced atomically, so a kill at any moment leaves either the old file or the new one.

    Args:
        state: Nested dicts, lists and tuples of tensors and plain values, such as a model's and an optimizer's
            `state_dict()`.
        path: The file to write. Its folder is created if necessary.

    Raises:
        OSError: If the file cannot be written. An earlier file at `path` is then unchanged.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    release_freed_memory()  # This makes room for the largest tensor's pages.
    with draft_path(path.parent) as draft, draft.open("wb", buffering=0) as file:
        writer = _Writer(file, DiskStore(path.parent))
        try:
            torch.save(tree_map_only(BoundTensor, writer.mapped, state), writer)  # type: ignore[arg-type]
        finally:
            if writer.error is not None:  # torch would report only that its archive has an unexpected length.
                raise OSError(writer.error.errno, f"The state could not be saved: {writer.error.strerror}", str(path))
        os.fsync(file.fileno())
        draft.replace(path)


def load_state(path: StrPath) -> Any:
    """Open a file of `save_state` or `torch.save`, whose large tensors are read only as they are used.

    Pass its parts to `load_state_dict`. Only tensors and plain values are unpickled, as with `weights_only=True`.

    Args:
        path: The file. It may be replaced or deleted while the result is in use, but not edited.

    Returns:
        The saved state, with every tensor on the CPU.

    Raises:
        ValueError: If the file is damaged, has another format, or holds other objects.
        OSError: If the file cannot be read.
    """
    with open_regular(Path(path)) as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} was not written by `save_state` or `torch.save`.")
        file.seek(0)
        try:
            state = torch.load(file, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{path} holds more than tensors and plain values, so it is not loaded.") from error
        except (RuntimeError, EOFError, KeyError, OSError) as error:
            raise ValueError(f"{path} is damaged, or was not written by `save_state` or `torch.save`.") from error
        backing = MappedFile(file.fileno(), path)
    window = Window.unscheduled(torch.device("cpu"), DiskStore(None))

    def bind(meta: Tensor) -> Tensor:
        if not meta.numel():
            return torch.empty_like(meta, device="cpu")
        run = Run(backing, checkpoint_offset(meta), meta.untyped_storage().nbytes() // meta.itemsize, meta.dtype)
        if run.end > len(backing.data):
            raise ValueError(f"{path} is damaged: a tensor ends after the file does.")
        weight = Weight(window, Source([run], meta.dtype), f"a tensor of {path}")
        tensor = StreamedTensor.of(weight, meta.dtype, meta.shape, meta.stride(), int(meta.storage_offset()))
        return tensor if meta.numel() * meta.itemsize > SMALL else tensor.read()

    return tree_map_only(Tensor, bind, state)


class _Writer:
    """A file for `torch.save`, which is given views of mapped files. Their pages leave RSS once they are written."""

    def __init__(self, file: FileIO, scratch: DiskStore) -> None:
        self._file, self._scratch = file, scratch
        self._values: dict[Weight, tuple[Tensor, Run]] = {}  # Tied tensors share an entry. The run owns the bytes.
        self._backings: set[Backing] = set()
        self.error: OSError | None = None

    def mapped(self, tensor: BoundTensor) -> Tensor:
        """Return a plain tensor with the values of a streamed one, which takes no memory until it is read."""
        weight = tensor._binding.weight
        if weight not in self._values:
            run = self._run(weight)
            run.backing.check()
            self._backings.add(run.backing)
            # torch saves whole storages, so the tensor needs one that covers only this run.
            self._values[weight] = torch.frombuffer(memory_of(run.values()), dtype=run.dtype), run
        return tensor._binding.view_of(self._values[weight][0], 0)

    def write(self, data: Any) -> None:
        try:
            write_all(self._file, memoryview(data))
        except OSError as error:
            self.error = error
            raise
        if len(data) > SMALL:
            for backing in self._backings:
                backing.drop(0, len(backing.data))

    def flush(self) -> None:
        """Do nothing, as the file has no buffer."""

    def _run(self, weight: Weight) -> Run:
        """Return a weight's bytes. One that is cast or joined as it is read is first written to a scratch file."""
        if weight.source.is_usable_in_place and weight.source.dtype == weight.dtype:
            return weight.source.runs[0]
        buffer = self._scratch.allocate(weight.numel, weight.dtype)
        for first, stop in pieces(weight.numel):
            buffer.write(first, weight.read_piece(first, stop))
        return buffer.run
