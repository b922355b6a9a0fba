"""Sending small tables to a device without making the host wait."""

from typing import Any

import numpy
import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """Return nested lists of integers as an int64 tensor on the device."""
    return staged(numpy.asarray(values, numpy.int64), device).to(device, non_blocking=True)


def staged(array: Any, device: torch.device) -> Tensor:
    """Return a numpy array as a host tensor. For a GPU it is pinned, as a copy from other memory would wait."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor
