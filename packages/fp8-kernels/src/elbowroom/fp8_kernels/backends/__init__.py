"""The compute back ends. A back end is a module with these functions of `reference`, which defines their results:

`quantize`, `dequantize`, `matmul`, `fp8_matmul`, `gated` and `gated_backward`.

Their inputs are already validated: weights are 2-D and not empty, grids are 2-D, and a block fits inside the weight.
"""

import logging
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from . import reference

logger = logging.getLogger(__name__)

_BY_DEVICE = {"cpu": ("cpu", "numba"), "cuda": ("gpu", "triton")}


def backend_for(device: torch.device) -> ModuleType:
    """Return the fastest back end that is available for the device."""
    return _load(device.type)


@cache
def _load(device_type: str) -> ModuleType:
    """Import a device type's back end, or warn and fall back to `reference` if its library is missing."""
    if device_type not in _BY_DEVICE:
        return reference
    package, library = _BY_DEVICE[device_type]
    try:
        import_module(library)
    except ImportError as error:
        logger.warning("FP8 layers run in plain torch, which is slower. Run `pip install %s` (%s).", library, error)
        return reference
    return import_module(f"{__name__}.{package}.launch")
