"""The places that bytes can go, and which of them serve a device."""

from dataclasses import dataclass
from pathlib import Path

import torch

from .disk import DiskTier, HostRoute
from .gpu import Gpu
from .interface import Tier
from .pinned import PinnedTier
from .place import default_host_budget
from .staged import StagedRoute


@dataclass(frozen=True)
class TierOptions:
    pinned: bool
    in_background: bool
    folder: Path | None
    host_budget: int | None


def tier_for(device: torch.device, options: TierOptions) -> Tier:
    if device.type == "cpu":
        return DiskTier(HostRoute(), options.folder, options.in_background)
    return gpu_tier(Gpu(device, options.pinned), options)


def gpu_tier(gpu: Gpu, options: TierOptions) -> Tier:
    budget = default_host_budget() if options.host_budget is None else options.host_budget
    return PinnedTier(
        gpu, budget, DiskTier(StagedRoute(gpu), options.folder, options.in_background), options.in_background
    )
