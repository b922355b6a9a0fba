"""Choosing the device and the compute dtype."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..config.launcher import default_device, world
from ..config.settings import HardwareSettings
from ..distributed.ranks import Ranks, join_ranks

logger = logging.getLogger(__name__)

_CPU_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class Hardware:
    """The device, the autocast dtype and the ranks of a run. With no `mixed_dtype`, it computes in the weights'."""

    device: torch.device
    mixed_dtype: torch.dtype | None
    ranks: Ranks = Ranks()

    def autocast(self, caches: bool = True) -> AbstractContextManager[Any]:
        if self.mixed_dtype is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.mixed_dtype, cache_enabled=caches)


def choose_hardware(settings: HardwareSettings, model_device: torch.device | None = None) -> Hardware:
    """Choose the device and the precision, and join the other ranks. A model that is on a GPU stays on that one."""
    device = default_device(settings.use_cpu)
    if device.type == "cuda" and world()[1] == 1 and model_device is not None and model_device.type == "cuda":
        device = model_device
    return Hardware(device, _mixed_dtype(settings, device), join_ranks(settings, device))


def _mixed_dtype(settings: HardwareSettings, device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype, or None. Unless the user has chosen, it is bfloat16 on a GPU that has it."""
    if settings.fp16 or settings.bf16:
        dtype = torch.float16 if settings.fp16 else torch.bfloat16
        if is_native(dtype, device):
            return dtype
        logger.warning("This %s has no %s instructions, so mixed precision is off.", device.type, dtype)
    elif settings.bf16 is None and device.type == "cuda" and is_native(torch.bfloat16, device):
        return torch.bfloat16
    return None


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether the device has instructions for `dtype`. Emulation on a CPU is hundreds of times slower."""
    if dtype not in _CPU_FEATURES:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in _CPU_FEATURES[dtype])
