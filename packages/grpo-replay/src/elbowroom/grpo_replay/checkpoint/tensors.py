"""Reading and writing `training_state.pt`, which has exact weights, the optimiser and each rank's random state."""

import pickle
import random
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError

_FILE = "training_state.pt"
_COMPARED_AT_ONCE = 2**22  # This many elements of a saved weight are in memory at a time.


def write_tensors(folder: Path, state: dict[str, Any], offloading: Any = None) -> None:
    """Write `training_state.pt`. A weight that the model's files hold bit for bit is stored as None.

    `offloading` is the offload-weights package, if some of the tensors are below the device.
    """
    files = _model_files(folder)
    weights = {
        name: None if name in files and _is_stored(files[name], name, weight) else weight.detach()
        for name, weight in state["weights"].items()
    }
    save = offloading.save_state if offloading else torch.save
    save(_plain(state | {"weights": weights}), folder / _FILE)


def read_tensors(folder: Path, offloading: Any = None, mmap: bool = False) -> dict[str, Any]:
    """Read `training_state.pt` without running code, and fill in the weights that the model's files hold.

    With `mmap`, or with `offloading`, the offload-weights package, large tensors are read only as they are used.
    """
    load = (
        offloading.load_state if offloading else partial(torch.load, map_location="cpu", weights_only=True, mmap=mmap)
    )
    try:
        state: dict[str, Any] = load(folder / _FILE)
    except pickle.UnpicklingError:
        raise InputError(f"{folder / _FILE} holds more than tensors and numbers. Code in it is never run.") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    files, weights = _model_files(folder), state["weights"]
    missing = {name: _read(files[name], name) for name, weight in weights.items() if weight is None}
    return state | {"weights": weights | missing}


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the states of Python's, NumPy's and torch's random generators as plain values."""
    algorithm, keys, *rest = np.random.get_state()
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    numpy = [algorithm, np.asarray(keys).tolist(), *rest]
    return {"python": random.getstate(), "numpy": numpy, "cpu": torch.get_rng_state().tolist(), "cuda": on_gpu}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    """Restore the generators from the result of `random_state`."""
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(torch.tensor(state["cpu"], dtype=torch.uint8))
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(torch.tensor(state["cuda"], dtype=torch.uint8), device)


def _plain(value: Any) -> Any:
    """Convert NumPy scalars to Python numbers. A user's schedule may return them, and `weights_only` refuses them."""
    if type(value) is dict:
        return {key: _plain(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _model_files(folder: Path) -> dict[str, Path]:
    """Return the safetensors file that holds each of the saved model's weights."""
    files: dict[str, Path] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files


def _is_stored(path: Path, name: str, weight: Tensor) -> bool:
    """Tell whether a file has exactly this weight. Each block of rows gets a new mapping, which frees the last."""
    if _read(path, name).shape != weight.shape:
        return False
    weight = torch.atleast_1d(weight.detach())
    step = max(_COMPARED_AT_ONCE * len(weight) // max(weight.numel(), 1), 1)
    blocks = (slice(start, start + step) for start in range(0, len(weight), step))
    return all(torch.equal(torch.atleast_1d(_read(path, name))[rows], weight[rows].cpu()) for rows in blocks)


def _read(path: Path, name: str) -> Tensor:
    """Read one tensor through its own mapping, so that its pages leave the RSS when it is freed."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
