"""Estimating the time of a step, so that the planner can compare strategies."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..inference.speculation.length import (
    ACCEPTANCE_AT_4_BITS,
    ACCEPTANCE_AT_8_BITS,
    ACCEPTANCE_OF_LOOKUP,
    Speculation,
    SweepCosts,
)
from .below import place_below
from .frozen import FrozenBytes
from .plan import MemoryStrategy, Workload


class _Costs(NamedTuple):
    """A device's costs, in the unit of `step_time`."""

    read: float  # This reads all weights once, which a batch of fewer rows must also do.
    stream: float  # This is added where the weights are streamed.
    offloading: float  # Offloading multiplies a micro-batch's time by this.
    spill: float  # This is added to a micro-batch whose gradients leave the device.
    optimizer: float  # This is the step of an offloaded optimiser.


_CPU = _Costs(read=16, stream=12, offloading=1.4, spill=220, optimizer=800)
_GPU = _Costs(read=200, stream=12000, offloading=2.6, spill=60_000, optimizer=400_000)
_GPU_LINK_RATE = 25e9  # A GPU's costs are for this many bytes a second, and for weights of 2 bytes.
_GPU_FLOPS, _THREAD_FLOPS = 300e12, 75e9
LAYER_LAUNCHES = 4e-4  # Without CUDA graphs, Python takes this many seconds to launch a layer's kernels.
_EXPERT_LAUNCHES = 8e-5
# A draft's step on a GPU reads this multiple of the true weights' bytes. In 8 bits it widens each matrix first.
DRAFT_READS = {4: 0.35, 8: 2.5}
_CPU_DRAFT_STEP = 12  # With 1 for each row, this was measured on SmolLM2-360M.
_ACCEPTANCE = {None: ACCEPTANCE_OF_LOOKUP, 4: ACCEPTANCE_AT_4_BITS, 8: ACCEPTANCE_AT_8_BITS}
_WITH_CPU_KERNELS = 0.6
_ACTIVATIONS_ON_DISK = 5  # A GPU's update takes this much longer if its activations overflow the host's memory.
_LENGTH_SHARES = (1, 1 / 4, 1 / 16, 1 / 64)  # Real lengths are not known, so these count alike.
_OFFLOADING_INPUTS = 1.05  # This is the factor where checkpointing leaves only the layers' inputs to move.


def step_time(workload: Workload, strategy: MemoryStrategy) -> float:
    """Estimate the time of one step. The unit is one token's forward pass in a large batch."""
    profile, costs, drafting = workload.profile, _costs(workload), speculation(workload, strategy)
    sweep = drafting.costs.sweep
    (rows, prefill), (completions, tokens) = workload.rollout_batch(strategy), workload.largest_micro_batch(strategy)
    rollout = math.ceil(workload.rows / rows) * sweep(prefill)
    for share in _LENGTH_SHARES:
        running = _running_rows(workload, strategy, share)
        per_token = drafting.costs.per_token(running, drafting.expected_length(running), drafting.acceptance)
        decoding = workload.rows / running * workload.completion_tokens * per_token / len(_LENGTH_SHARES)
        rollout += decoding * (_WITH_CPU_KERNELS if workload.uses_cpu_kernels(strategy) else 1)
    sweeps = (2 if profile.is_adapted else 3) + strategy.activation_checkpointing
    update = math.ceil(workload.rows / completions) * sweeps * sweep(tokens) * workload.settings.batches.num_iterations
    if strategy.offload_activations:
        update *= _OFFLOADING_INPUTS if strategy.activation_checkpointing else costs.offloading
        if workload.is_gpu and place_below(workload, strategy).disk["activations"]:
            update *= _ACTIVATIONS_ON_DISK
    if workload.streams_trainable(strategy):
        update += math.ceil(workload.rows / completions) * costs.spill * workload.settings.batches.num_iterations
    if strategy.offload_optimizer:
        update += costs.optimizer * float(workload.settings.batches.steps_per_generation_batch)
    return update + (0 if workload.settings.use_vllm else rollout)


def speculation(workload: Workload, strategy: MemoryStrategy) -> Speculation:
    """Return how the strategy drafts, with what a sweep and a draft cost."""
    profile, costs, bits = workload.profile, _costs(workload), strategy.draft_bits
    share = streamed_share(workload.on_device(strategy).profile.frozen, strategy)
    sweep = SweepCosts(costs.read, costs.stream * share, overlaps=workload.is_gpu)
    # A token reads its row's cache as a sweep reads the weights: once to be checked, and once more if a copy drafts it.
    row_cache = sum(
        size * min(workload.completion_tokens / 2, window or math.inf) for window, size in profile.token_bytes.items()
    )
    sweep = replace(sweep, attention=costs.read * row_cache / profile.streamable.total * (2 if bits else 1))
    if (experts := profile.experts) and workload.is_paged:
        sweep = replace(sweep, expert_share=experts.weight_share, chosen_share=experts.per_token / experts.count)
    if bits and workload.is_gpu:
        launches = draft_launch_seconds(workload, strategy) * _GPU_FLOPS / (2 * profile.multiplied_weights)
        sweep = replace(sweep, draft_step=max(costs.read * DRAFT_READS[bits], launches), draft_row=1)
    elif bits:
        sweep = replace(sweep, draft_step=_CPU_DRAFT_STEP, draft_row=1)
    return Speculation(strategy.speculative_tokens, strategy.draft_bytes, sweep, _ACCEPTANCE[bits])


def draft_launch_seconds(workload: Workload, strategy: MemoryStrategy) -> float:
    """Return the time that Python takes to launch a draft's step on a GPU. It goes through the experts one by one."""
    experts, rows = workload.profile.experts, workload.rollout_batch(strategy)[0]
    chosen = min(experts.count, rows * experts.per_token) if experts else 0
    return workload.profile.layers * (LAYER_LAUNCHES + chosen * _EXPERT_LAUNCHES)


def _costs(workload: Workload) -> _Costs:
    """Return the device's costs at the rate of its link."""
    itemsize, rate = float(workload.profile.streamable.link_itemsize), workload.link_rate
    if workload.profile.experts:  # The unit of time is for the weights that one token is multiplied by.
        itemsize *= workload.profile.experts.sparsity
    if not workload.is_gpu:
        from_disk = 0 if rate is None else itemsize / rate * workload.threads * _THREAD_FLOPS / 2
        return _CPU._replace(stream=_CPU.stream + from_disk)
    slowness = _GPU_LINK_RATE / (rate or _GPU_LINK_RATE)
    return _GPU._replace(
        stream=_GPU.stream * slowness * itemsize / 2,
        offloading=1 + (_GPU.offloading - 1) * slowness,
        spill=_GPU.spill * slowness,
    )


def streamed_share(weights: FrozenBytes, strategy: MemoryStrategy) -> float:
    """Return the share of the weights that a pass through the layers brings to the device."""
    if strategy.weight_budget is None or strategy.weight_budget >= weights.total:
        return 0
    staying = strategy.weight_budget - strategy.draft_bytes - 4 * weights.largest  # The last is the window.
    return min(max(1 - staying / max(weights.total - weights.table, 1), 0), 1)


def _running_rows(workload: Workload, strategy: MemoryStrategy, share: float) -> float:
    """Return how many rows are decoded at once if completions have this share of their most tokens."""
    rows, token_bytes = workload.rollout_batch(strategy)[0], workload.profile.token_bytes
    prompt = workload.prompt_tokens / min(rows, workload.settings.batches.num_generations)
    tokens = prompt + share * workload.completion_tokens
    row_bytes = sum(size * min(tokens, window or tokens) for window, size in token_bytes.items())
    return min(rows, max(strategy.kv_cache_bytes / row_bytes, 1)) if strategy.kv_cache_bytes else rows
