"""From the trainer's arguments to the planner's numbers, before any weight is loaded."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ..config.settings import MemorySettings
from ..inference.lengths import CompletionLimit
from ..model.architecture import adapter_config
from ..model.hardware import Hardware
from ..model.loading.spec import ModelSpec
from ..rewards.models import reward_models_among
from .gpu_usage import expected_overhead
from .machine import OtherMachine, with_room_here
from .plan import Workload
from .profile import profile_model


def describe_workload(
    source: ModelSpec | nn.Module,
    rewards: Sequence[Any],
    longest_prompt: int,
    settings: MemorySettings,
    hardware: Hardware,
    peft_config: Any,
    other: OtherMachine | None = None,
    link_rate: float | None = None,
) -> Workload:
    """Profile the policy and the reward models, and measure this machine or take `other`. Every rank must call it."""
    profile = profile_model(source, settings, hardware, peft_config)
    completion = CompletionLimit(settings.max_completion_length, profile.context).room_after(longest_prompt)
    outlines = [reward_model.profile() for reward_model in reward_models_among(rewards)]
    reward_models = [outline.model for outline in outlines]
    # Without gradients, a forward pass holds about four tensors of the MLP's width at once.
    per_token = [16 * model.config.get_text_config().hidden_size * model.dtype.itemsize for model in reward_models]
    loaded = [model for model in (source, *reward_models) if isinstance(model, nn.Module)]
    weights, batches = [weight for model in loaded for weight in model.parameters()], settings.batches
    workload = Workload(
        settings,
        profile,
        prompt_tokens=longest_prompt,
        completion_tokens=completion,
        prompts=math.ceil(batches.generation_batch_size / batches.num_generations / hardware.ranks.count),
        is_gpu=hardware.device.type == "cuda",
        link_rate=link_rate,
        threads=torch.get_num_threads(),
        reward_bytes=sum(weight.nbytes for model in reward_models for weight in model.parameters()),
        reward_loading_bytes=max((outline.loading_bytes for outline in outlines), default=0),
        scoring_bytes=max(per_token, default=0) * batches.per_device_train_batch_size * (longest_prompt + completion),
    )
    if other is None or other.card is None:
        # Ranks differ a little in what they hold, and all must choose the same strategy.
        held = max(hardware.ranks.gather(_held_beside(weights, hardware.device, keeps_files=settings.fp8)))
        workload = with_room_here(replace(workload, held_bytes=held), hardware)
    return workload if other is None else other.limited(workload)


def run_settings(
    given: MemorySettings, source: ModelSpec | nn.Module, hardware: Hardware, peft_config: Any
) -> MemorySettings:
    """Fill in the settings that follow from the model and the ranks."""
    adapter = source.adapter_config if isinstance(source, ModelSpec) else adapter_config(source)
    return replace(given, trains_base=adapter is None and peft_config is None, ranks=hardware.ranks.count)


def _held_beside(weights: Sequence[Tensor], device: torch.device, keeps_files: bool) -> int:
    """Return the bytes that the process holds on the device, apart from `weights`.

    With `keeps_files`, their mapped files count in full, as quantizing reads all of a file, and it stays mapped.
    """
    weights = [weight for weight in weights if weight.device == device and not hasattr(weight, "is_streamed")]
    if device.type == "cuda":
        tensors = max(torch.cuda.memory_allocated(device) - sum(weight.nbytes for weight in weights), 0)
        return tensors + expected_overhead(device)
    process, sizes = psutil.Process(), {weight.data_ptr(): weight.nbytes for weight in weights}
    held = int(process.memory_info().rss)
    if sizes and sys.platform == "linux":  # Of weights in a mapped file, only the pages that were read count.
        for mapping in (entry for entry in process.memory_maps(grouped=False) if entry.path.startswith("/")):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            if sum(sizes.pop(address) for address in list(sizes) if start <= address < end):
                held += mapping.size * keeps_files - mapping.rss
    return max(held - sum(sizes.values()), 0)
