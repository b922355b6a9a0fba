"""Mappings from names to tensors."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..files import Identity, StrPath, identity, open_regular, read_tensor
from ..safetensors_header import Place, read_header
from .entries import InSafetensors, file_name, parse_entry
from .index import check_index, read_index
from .reading import load_offloaded_weight

_Value = TypeVar("_Value")


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """Tensors in memory, in `.dat` files and in safetensors files, each read when it is asked for. Memory wins.

    `index` defaults to the one in `save_folder`. What is read from a file goes to `device`.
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
        self._headers: dict[Path, tuple[Identity, dict[str, Place]]] = {}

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
        path = safetensors_path(key, entry, self.save_folder)
        with open_regular(path) as file:
            found, known = identity(file.fileno()), self._headers.get(path)
            if known is None or known[0] != found:
                known = self._headers[path] = found, read_header(file)
            if entry.name not in known[1]:
                raise ValueError(f"The index puts {key} in {path} as {entry.name}, but the file has no such tensor.")
            layout, start = known[1][entry.name]
            tensor = read_tensor(file, start, layout)
        return tensor if entry.dtype is None else tensor.to(entry.dtype)


def safetensors_path(name: str, entry: InSafetensors, folder: StrPath | None) -> Path:
    """A relative path starts from the working directory, as in accelerate, or else from the folder."""
    for path in (Path(entry.file), Path(folder or "", entry.file)):
        if path.exists():
            return path
    raise FileNotFoundError(f"{name} is in the index, but its file {entry.file} is missing.")


class PrefixedDataset(Mapping[str, _Value]):
    """The part of `dataset` whose keys start with `prefix`, under the rest of those keys."""

    def __init__(self, dataset: Mapping[str, _Value], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> _Value:
        return self.dataset[f"{self.prefix}{key}"]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.prefix + key in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def extract_submodules_state_dict(
    state_dict: Mapping[str, _Value], submodule_names: Iterable[str]
) -> dict[str, _Value]:
    """What belongs to these modules, by whole parts of the path: `a.1` takes `a.1` and `a.1.a`, and not `a.10`."""
    if isinstance(submodule_names, str):
        raise TypeError(f"`submodule_names` must be a list of names, such as [{submodule_names!r}].")
    members: dict[str, list[str]] = {name: [] for name in submodule_names}
    for key in state_dict:
        for path in accumulate(key.split("."), "{}.{}".format):
            if path in members:
                members[path].append(key)
    return {key: state_dict[key] for key in dict.fromkeys(chain.from_iterable(members.values()))}
