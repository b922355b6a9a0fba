"""The back ends. Each is a module with the functions of `reference`, which defines what they compute.

They take checked input: 2-D weights that are not empty, a 2-D grid, and a block no larger than the weight.
"""

import logging
from functools import cache
from importlib import import_module

import torch

from . import reference
from .interface import Backend

logger = logging.getLogger(__name__)

_BY_DEVICE = {"cpu": ("cpu", "numba"), "cuda": ("gpu", "triton")}


def backend_for(device: torch.device) -> Backend:
    return _load(device.type)


@cache
def _load(device_type: str) -> Backend:
    if device_type not in _BY_DEVICE:
        return reference
    package, library = _BY_DEVICE[device_type]
    try:
        import_module(library)
    except ImportError as error:
        logger.warning("FP8 layers run in plain torch, which is slower. `pip install %s` (%s).", library, error)
        return reference
    backend: Backend = import_module(f"{__name__}.{package}.launch")
    return backend
