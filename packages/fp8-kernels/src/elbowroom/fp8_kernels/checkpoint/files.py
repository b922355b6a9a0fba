"""Finding a checkpoint's files, and reading one tensor at a time."""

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
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*", "NOTICE*")
CHAT_TEMPLATES = "additional_chat_templates"  # This is a folder.
_WEIGHT_FILES = (SINGLE_FILE, "pytorch_model.bin")


class _Reader(NamedTuple):
    """A stored tensor's shape, and a function that reads it."""

    shape: Sequence[int]
    read: Callable[[], Tensor]


class CheckpointFiles:
    """The config and raw tensors of a checkpoint in a local folder or on the Hub."""

    def __init__(self, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
        self.folder = _local_folder(os.fspath(name_or_path), hub_options)
        if not (self.folder / CONFIG).exists() and (self.folder / "adapter_config.json").exists():
            raise ValueError(f"{name_or_path} is an adapter. Load its base model, then `PeftModel.from_pretrained`.")
        self.config = read_json(self.folder / CONFIG)
        self._readers: dict[str, _Reader] = {}
        listed = _weight_files(self.folder)
        if listed is None:
            raise FileNotFoundError(f"{self.folder} has no {' or '.join(_WEIGHT_FILES)}, as one file or in shards.")
        for file_name, wanted in listed.items():
            found = _open(self.folder / file_name)
            if missing := sorted(set(wanted) - set(found)):
                raise ValueError(f"{missing[0]}: the index puts it in {self.folder / file_name}, but it is absent.")
            self._readers |= {name: found[name] for name in wanted or found}
        self.names = list(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def read(self, name: str) -> Tensor:
        return self._readers[name].read()

    def meta_tensor(self, name: str) -> Tensor:
        """Return a meta tensor with the stored tensor's shape."""
        return torch.empty(self._readers[name].shape, device="meta")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}, so it is not a complete model.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object.")
    return content


def _local_folder(name: str, hub_options: dict[str, Any]) -> Path:
    """Return the checkpoint's folder, downloading it first if `name` is a model on the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise FileNotFoundError(f"There is no folder {name}. Pass a model's folder or its name on the Hub.")
    from huggingface_hub import snapshot_download

    download = partial(snapshot_download, name, ignore_patterns=["*/*"], **hub_options)
    try:
        folder = Path(download(allow_patterns=[*SIDE_FILES, SINGLE_FILE, "model*-of-*.safetensors"]))
        download(allow_patterns=[f"{CHAT_TEMPLATES}/*"], ignore_patterns=None)
        listed = _weight_files(folder)
        if listed is None or not all((folder / file_name).exists() for file_name in listed):
            download(allow_patterns=list(listed or _WEIGHT_FILES))
    except Exception as error:  # The errors of the Hub and its HTTP client have no common base class.
        raise OSError(f"{name} is not a folder, and could not be fetched from the Hub: {error}") from error
    return folder


def _weight_files(folder: Path) -> dict[str, list[str]] | None:
    """Map each weight file to the tensors that the index lists for it. Return None if there are no weights."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return {name: []}
        if (index := folder / (name + INDEX_SUFFIX)).is_file():
            weight_map = read_json(index).get("weight_map")
            if not weight_map or not isinstance(weight_map, dict):
                raise ValueError(f"{index} has no `weight_map`.")
            files: dict[str, list[str]] = {}
            for tensor, file_name in weight_map.items():
                if not isinstance(file_name, str) or Path(file_name).name != file_name:
                    raise ValueError(f"{tensor}: {index} puts it in {file_name!r}, which is not in the same folder.")
                files.setdefault(file_name, []).append(tensor)
            return files
    return None


def _open(path: Path) -> dict[str, _Reader]:
    """Open a safetensors or `.bin` file, and return a lazy reader for each tensor."""
    if not path.is_file():
        raise FileNotFoundError(f"The shard {path} is missing.")
    try:
        if path.suffix == ".safetensors":
            # Avoid mmap, because pages that were read would count towards this process's memory until the end.
            file = safe_open(path, "pt", backend="pread")
            return {
                name: _Reader(file.get_slice(name).get_shape(), partial(file.get_tensor, name))
                for name in file.offset_keys()
            }
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: _Reader(tensor.shape, tensor.clone) for name, tensor in tensors.items()}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, AttributeError, EOFError, OSError) as error:
        raise ValueError(f"{path} cannot be read as plain tensors: {error}") from None
