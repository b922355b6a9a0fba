"""Read-only mappings from names to tensors, with accelerate's signatures."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..files import FileIdentity, StrPath, file_identity, open_regular, read_tensor
from ..safetensors_header import TensorLocation, read_header
from .entries import InSafetensors, file_name, parse_entry
from .index import check_index, read_index
from .reading import load_offloaded_weight

_T = TypeVar("_T")


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """A lazy mapping from names to tensors that are in memory, in `.dat` files or in safetensors files.

    A file is read each time its tensor is looked up, and `in` reads nothing. A name in `state_dict` takes precedence
    over the same name in the index.

    Args:
        state_dict: Tensors that are already in memory. They are returned as they are.
        save_folder: The offload folder that contains the `.dat` files.
        index: Entries by tensor name. The default is the `index.json` in `save_folder`.
        device: The device for tensors that are read from a file. The default is the CPU.

    Raises:
        ValueError: If `state_dict`, `save_folder` and `index` are all None, or the index is damaged. A lookup raises it
            if the tensor's file is damaged.
        FileNotFoundError: If `index.json` is needed and missing. A lookup raises it if the tensor's file is missing.
    """

    def __init__(
        self,
        state_dict: Mapping[str, Tensor] | None = None,
        save_folder: StrPath | None = None,
        index: Mapping[str, Any] | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise ValueError("Give a `state_dict`, a `save_folder` or an `index`.")
        if index is not None:
            check_index(index)
        elif save_folder is not None:
            index = read_index(Path(save_folder))
        self.state_dict = {} if state_dict is None else state_dict
        self.save_folder, self.index, self.device = save_folder, {} if index is None else index, device
        self.all_keys = list(dict.fromkeys(chain(self.state_dict, self.index)))
        self._headers: dict[Path, tuple[FileIdentity, dict[str, TensorLocation]]] = {}

    def __getitem__(self, key: str) -> Tensor:
        if key in self.state_dict:
            return self.state_dict[key]
        if isinstance(entry := parse_entry(key, self.index[key]), InSafetensors):
            tensor = self._read_safetensors(key, entry)
        elif self.save_folder is None:
            raise ValueError(f"{key} is in a `.dat` file, so the loader needs a `save_folder`.")
        else:
            tensor = load_offloaded_weight(Path(self.save_folder, file_name(key)), self.index[key])
        return tensor if self.device is None else tensor.to(self.device)

    def __contains__(self, key: object) -> bool:
        return key in self.state_dict or key in self.index

    def __iter__(self) -> Iterator[str]:
        return iter(self.all_keys)

    def __len__(self) -> int:
        return len(self.all_keys)

    def _read_safetensors(self, key: str, entry: InSafetensors) -> Tensor:
        """Read a tensor from a safetensors file. The header is cached until the file changes."""
        path = safetensors_path(key, entry, self.save_folder)
        with open_regular(path) as file:
            identity, header = self._headers.get(path, (None, {}))
            if identity != (current := file_identity(file.fileno())):
                header = read_header(file)
                self._headers[path] = current, header
            if entry.name not in header:
                raise ValueError(f"The index puts {key} in {path} as {entry.name}, but the file has no such tensor.")
            layout, start = header[entry.name]
            tensor = read_tensor(file, start, layout)
        return tensor if entry.dtype is None else tensor.to(entry.dtype)


def safetensors_path(name: str, entry: InSafetensors, folder: StrPath | None) -> Path:
    """Find an entry's file. A relative path is tried from the working directory, as in accelerate, then `folder`."""
    for path in (Path(entry.file), Path(folder or "", entry.file)):
        if path.exists():
            return path
    raise FileNotFoundError(f"{name} is in the index, but its file {entry.file} is missing.")


class PrefixedDataset(Mapping[str, _T]):
    """A view of the items in a mapping whose keys start with a prefix. Its keys are without the prefix.

    Args:
        dataset: The mapping, such as a state dict or an `OffloadedWeightsLoader`.
        prefix: The start of the keys to include, with any trailing dot, such as "model.layers.0.".
    """

    def __init__(self, dataset: Mapping[str, _T], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> _T:
        return self.dataset[f"{self.prefix}{key}"]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.prefix + key in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def extract_submodules_state_dict(state_dict: Mapping[str, _T], submodule_names: Iterable[str]) -> dict[str, _T]:
    """Select the items of a state dict that belong to the given submodules.

    Names match whole path components: "a.1" selects "a.1" and "a.1.weight", but not "a.10".

    Args:
        state_dict: A mapping with dotted names as its keys.
        submodule_names: The dotted names of the submodules.

    Returns:
        The selected items under their original keys, in the order of `submodule_names`.

    Raises:
        TypeError: If `submodule_names` is a single string.
    """
    if isinstance(submodule_names, str):
        raise TypeError(f"`submodule_names` must be a list of names, such as [{submodule_names!r}].")
    members: dict[str, list[str]] = {name: [] for name in submodule_names}
    for key in state_dict:
        for path in accumulate(key.split("."), "{}.{}".format):
            if path in members:
                members[path].append(key)
    return {key: state_dict[key] for key in dict.fromkeys(chain.from_iterable(members.values()))}
