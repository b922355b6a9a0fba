"""From the trainer's arguments to the planner's numbers, before any weight is loaded."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ..config.settings import MemorySettings, WorkloadSettings
from ..inference.lengths import Lengths
from ..model.hardware import Hardware
from ..model.loading.spec import ModelSpec
from ..rewards.models import reward_models_among
from .gpu_usage import expected_overhead
from .plan import Workload
from .profile import profile_model


def describe_workload(
    source: ModelSpec | nn.Module,
    rewards: Sequence[Any],
    longest_prompt: int,
    memory: MemorySettings,
    settings: WorkloadSettings,
    hardware: Hardware,
    peft_config: Any,
) -> Workload:
    profile = profile_model(source, settings, hardware, peft_config)
    completion = Lengths(settings.max_completion_length, profile.context).room_after(longest_prompt)
    outlines = [each.outline() for each in reward_models_among(rewards)]
    judges = [each.model for each in outlines]
    # Without gradients, a pass holds about four tensors of the MLP's width at once.
    widest = max((16 * each.config.get_text_config().hidden_size * each.dtype.itemsize for each in judges), default=0)
    weights = [weight for each in (source, *judges) if isinstance(each, nn.Module) for weight in each.parameters()]
    return Workload(
        memory,
        settings,
        profile,
        prompt_tokens=longest_prompt,
        completion_tokens=completion,
        prompts=math.ceil(memory.batches.generation_batch_size / memory.batches.num_generations / hardware.ranks.count),
        is_gpu=hardware.device.type == "cuda",
        # Ranks differ a little in these, and all must make the same strategy.
        held_bytes=max(hardware.ranks.gather(_held_beside(weights, hardware.device, keeps_files=memory.fp8))),
        device_bytes=min(hardware.ranks.gather(_device_bytes(hardware.device))),
        reward_bytes=sum(weight.nbytes for each in judges for weight in each.parameters()),
        reward_loading_bytes=max((each.loading_bytes for each in outlines), default=0),
        scoring_bytes=widest * memory.batches.per_device_train_batch_size * (longest_prompt + completion),
    )


def _device_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().total)
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device) + expected_overhead(device), total)


def _held_beside(weights: Sequence[Tensor], device: torch.device, keeps_files: bool) -> int:
    """What the process has on the device, apart from these. Quantizing reads a mapped file whole, and it stays."""
    weights = [each for each in weights if each.device == device and not hasattr(each, "is_streamed")]
    if device.type == "cuda":
        tensors = max(torch.cuda.memory_allocated(device) - sum(each.nbytes for each in weights), 0)
        return tensors + expected_overhead(device)
    process, sizes = psutil.Process(), {each.data_ptr(): each.nbytes for each in weights}
    held = int(process.memory_info().rss)
    if sizes and sys.platform == "linux":  # of weights in a mapped file, only the pages that were read count
        for mapping in (each for each in process.memory_maps(grouped=False) if each.path.startswith("/")):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            if sum(sizes.pop(address) for address in list(sizes) if start <= address < end):
                held += mapping.size * keeps_files - mapping.rss
    return max(held - sum(sizes.values()), 0)
