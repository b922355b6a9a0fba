"""A checkpoint's files: finding them, and reading one tensor at a time."""

import json
import os
import pickle
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_SUFFIX = ".index.json"
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*", "NOTICE*")
CHAT_TEMPLATES = "additional_chat_templates"  # a folder
_WEIGHT_FILES = (SINGLE_FILE, "pytorch_model.bin")


class _Reader(NamedTuple):
    shape: Sequence[int]
    read: Callable[[], Tensor]


class Files:
    def __init__(self, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
        self.folder = _local_folder(os.fspath(name_or_path), hub_options)
        if not (self.folder / CONFIG).exists() and (self.folder / "adapter_config.json").exists():
            raise ValueError(f"{name_or_path} is an adapter. Load its base model, then `PeftModel.from_pretrained`.")
        self.config = read_json(self.folder / CONFIG)
        self._readers: dict[str, _Reader] = {}
        listed = _weight_files(self.folder)
        if listed is None:
            raise FileNotFoundError(f"{self.folder} has no {' or '.join(_WEIGHT_FILES)}, whole or in shards.")
        for file_name, wanted in listed.items():
            found = _open(self.folder / file_name)
            if missing := sorted(set(wanted) - set(found)):
                raise ValueError(f"{missing[0]}: the index puts it in {self.folder / file_name}, which lacks it.")
            self._readers |= {name: found[name] for name in wanted or found}

    @property
    def names(self) -> list[str]:
        return list(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Tensor:
        return self._readers[name].read()

    def outline(self, name: str) -> Tensor:
        """Its shape, with no values."""
        return torch.empty(self._readers[name].shape, device="meta")


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it is not a whole model.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def _local_folder(name: str, hub_options: dict[str, Any]) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(f"There is no folder {name}. Give a model's folder, or its name on the hub.")
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, name, ignore_patterns=["*/*"], **hub_options)
    try:
        folder = Path(download(allow_patterns=[*COMPANIONS, SINGLE_FILE, "model*-of-*.safetensors"]))
        download(allow_patterns=[f"{CHAT_TEMPLATES}/*"], ignore_patterns=None)
        listed = _weight_files(folder)
        if listed is None or not all((folder / file_name).exists() for file_name in listed):
            download(allow_patterns=list(listed or _WEIGHT_FILES))
    except Exception as error:  # the hub's and its HTTP client's have no common class
        raise OSError(f"{name} is not a folder, and could not be fetched from the hub: {error}") from error
    return folder


def _weight_files(folder: Path) -> dict[str, list[str]] | None:
    """Each file, with the tensors that an index says it has."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return {name: []}
        if (index := folder / (name + INDEX_SUFFIX)).is_file():
            places = read_json(index).get("weight_map")
            if not places or not isinstance(places, dict):
                raise ValueError(f"{index} has no `weight_map`.")
            files: dict[str, list[str]] = {}
            for tensor, file_name in places.items():
                if not isinstance(file_name, str) or Path(file_name).name != file_name:
                    raise ValueError(f"{tensor}: {index} puts it in {file_name!r}, which is not a file beside it.")
                files.setdefault(file_name, []).append(tensor)
            return files
    return None


def _open(path: Path) -> dict[str, _Reader]:
    if not path.is_file():
        raise FileNotFoundError(f"The shard {path} is missing.")
    try:
        if path.suffix == ".safetensors":
            # Not mapped: pages that have been read would count as this process's memory until the end.
            file = safe_open(path, "pt", backend="pread")
            return {
                name: _Reader(file.get_slice(name).get_shape(), partial(file.get_tensor, name))
                for name in file.offset_keys()
            }
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: _Reader(tensor.shape, tensor.clone) for name, tensor in tensors.items()}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, AttributeError, EOFError, OSError) as error:
        raise ValueError(f"{path} cannot be read as plain tensors: {error}") from None
