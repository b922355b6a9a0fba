"""`training_state.pt`: exact weights, the optimiser and each rank's random state."""

import pickle
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError

_FILE = "training_state.pt"


def write_tensors(folder: Path, state: dict[str, Any]) -> None:
    """Weights that the model's own files hold, under the same name and bit for bit, are not stored twice."""
    files = _model_files(folder)
    weights = {
        name: None if name in files and torch.equal(_read(files[name], name), each.cpu()) else each.detach()
        for name, each in state["weights"].items()
    }
    torch.save(_plain(state | {"weights": weights}), folder / _FILE)


def read_tensors(folder: Path) -> dict[str, Any]:
    try:
        state: dict[str, Any] = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{folder / _FILE} holds more than tensors and numbers. Code in it is never run.") from None
    files, weights = _model_files(folder), state["weights"]
    return state | {"weights": {n: _read(files[n], n) if each is None else each for n, each in weights.items()}}


def random_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    numpy = [kind, np.asarray(keys).tolist(), *rest]
    return {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state().tolist(), "cuda": on_gpu}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8), device)


def _plain(value: Any) -> Any:
    """`weights_only` refuses numpy's numbers, which a user's schedule may give."""
    if type(value) is dict:
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _model_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def _read(path: Path, name: str) -> Tensor:
    """Through a mapping of its own, so that its pages leave the process with it."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
