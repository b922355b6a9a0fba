"""From the trainer's arguments to a plan, before any weight is loaded."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
from torch import nn

from ..config import GRPOConfig
from ..data.prompts import PromptCodec
from ..model.hardware import Hardware
from ..model.loading import ModelSource, storage_dtype
from ..types import InputError, Row
from .facts import read_facts
from .planner import Plan, Workload, make_plan


def plan_run(
    source: ModelSource,
    tokenizer: Any,
    longest_rows: Sequence[Row],
    config: GRPOConfig,
    hardware: Hardware,
    peft_config: Any,
    quantization: Any,
) -> Plan:
    """For the longest prompt, with every completion at its longest."""
    facts = read_facts(source, config, hardware, peft_config, quantization)
    codec = PromptCodec(tokenizer, config.chat_template_kwargs, facts.context)
    prompt = max((len(codec.encode(row).token_ids) for row in longest_rows), default=1)
    lengths = [config.max_completion_length, facts.context and facts.context - prompt]
    if not any(lengths):
        raise InputError("This model has no context limit, so `max_completion_length` must be set.")
    prompts = math.ceil((config.generation_batch_size or 1) / config.num_generations / hardware.ranks.count)
    is_gpu, process = hardware.device.type == "cuda", psutil.Process().memory_info().rss
    if isinstance(source, nn.Module):  # the plan counts its weights apart
        weights = (each for each in source.parameters() if each.is_cpu and not hasattr(each, "is_streamed"))
        process = max(process - sum(each.nbytes for each in weights), process // 4)
    dtype = hardware.mixed_dtype or getattr(source, "dtype", None) or storage_dtype(config, hardware, facts.is_adapted)
    shape = prompt, min(filter(None, lengths)), prompts, getattr(dtype, "itemsize", 4)
    return make_plan(Workload(facts, *shape, 0 if is_gpu else process, is_gpu), config)
