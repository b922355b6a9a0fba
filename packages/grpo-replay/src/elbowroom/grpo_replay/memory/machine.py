"""The room on the machine that a plan is for: this one, which is measured, or one that is only described."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from ..config.cards import Card
from ..config.settings import HardwareSettings
from ..distributed.ranks import Ranks
from ..errors import InputError
from ..model.hardware import Hardware, choose_hardware
from .estimate import DISK_RATE
from .gpu_usage import USUAL_OVERHEAD, expected_overhead
from .plan import Workload
from .siblings import import_sibling
from .weight_loader import offload_folder

_HOST_PROCESS = 2 * 2**30  # This allows for Python, torch and CUDA's libraries. It was not measured on a card.


@dataclass(frozen=True)
class OtherMachine:
    """A machine to plan for. With no `card` it has this one's device, and with no `host_bytes` any host memory."""

    card: Card | None
    host_bytes: int | None

    def hardware(self, settings: HardwareSettings) -> Hardware:
        """Return the device and the precision that a run would have there. No GPU is touched."""
        if self.card is None:
            return choose_hardware(settings)
        if settings.use_cpu:
            raise InputError("Give --gpu or `use_cpu`, not both.")
        wants_bf16 = self.card.has_bf16 and settings.bf16 is not False
        return Hardware(
            torch.device("cuda", 0), torch.float16 if settings.fp16 else torch.bfloat16 if wants_bf16 else None
        )

    def limited(self, workload: Workload) -> Workload:
        """Give a workload this machine's sizes. Its disk is not known, so any amount fits there."""
        if not workload.is_gpu:
            return replace(workload, device_bytes=self.host_bytes, disk_bytes=None)
        workload = replace(workload, host_bytes=self.host_bytes, disk_bytes=None)
        if self.card is None:
            return workload
        size, draft = int(self.card.gib * 2**30), workload.profile.draft
        weights = workload.profile.streamable
        is_on_disk = (
            self.host_bytes is not None and weights.total * weights.link_share > self.host_bytes - _HOST_PROCESS
        )
        if draft and not self.card.has_bf16:  # The 4-bit kernel came with bf16.
            draft = replace(draft, by_bits={bits: size for bits, size in draft.by_bits.items() if bits != 4})
        workload = replace(
            workload,
            link_rate=DISK_RATE if is_on_disk else 1e9 * self.card.link_rate,
            profile=replace(workload.profile, draft=draft),
        )
        return replace(workload, held_bytes=USUAL_OVERHEAD, device_bytes=size, host_held_bytes=_HOST_PROCESS).with_vllm(
            size
        )


def with_room_here(workload: Workload, hardware: Hardware) -> Workload:
    """Measure the device, the host's memory and the disk. All ranks call it, and get the same figures."""
    ranks, rss, settings = hardware.ranks, psutil.Process().memory_info().rss, workload.settings
    host, disk = int(psutil.virtual_memory().total), None
    if settings.memory_budget is not None and os.name == "posix":
        free = import_sibling("offload_weights.tiers.place", "`memory_budget`").available_host_memory()
        host = host if free is None else rss + free // _ranks_here(ranks)
        disk = min(ranks.gather(free_disk(offload_folder(settings)) // _ranks_here(ranks)))
    host = min(ranks.gather(host))
    if not workload.is_gpu:
        return replace(workload, device_bytes=host, disk_bytes=disk).with_vllm(psutil.virtual_memory().total)
    free, total = torch.cuda.mem_get_info(hardware.device)
    on_gpu = min(free + torch.cuda.memory_reserved(hardware.device) + expected_overhead(hardware.device), total)
    sizes = {"device_bytes": min(ranks.gather(on_gpu)), "host_held_bytes": max(ranks.gather(rss))}
    workload = workload.with_vllm(total)
    return replace(workload, host_bytes=host, disk_bytes=disk, **sizes)  # type: ignore[arg-type]


def free_disk(folder: str) -> int:
    """Return the free space where `folder` is, or will be once it is made."""
    path = Path(folder).absolute()
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free


def _ranks_here(ranks: Ranks) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count))
