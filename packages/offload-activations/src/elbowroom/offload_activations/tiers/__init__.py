"""Tiers hold offloaded bytes: pinned host memory for a GPU, and a file on disk for a CPU or a GPU."""

from pathlib import Path

import torch

from .disk import DiskTier, HostRoute
from .gpu import Gpu
from .interface import Tier
from .pinned import PinnedTier
from .place import default_host_budget
from .staged import StagedRoute


def make_tier(device: torch.device, pin: bool, background: bool, folder: Path | None, host_budget: int | None) -> Tier:
    """Build the tier for a device: disk for a CPU, and host memory that overflows to disk for a GPU."""
    if device.type == "cpu":
        return DiskTier(HostRoute(), folder, background)
    gpu = Gpu(device, pin)
    disk = DiskTier(StagedRoute(gpu), folder, background, gpu.enter_thread)
    return PinnedTier(gpu, default_host_budget() if host_budget is None else host_budget, disk, background)
