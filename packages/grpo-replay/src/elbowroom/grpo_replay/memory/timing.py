"""Estimating the time of a step, so that the planner can compare strategies."""

import math
from typing import NamedTuple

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
_WITH_CPU_KERNELS = 0.6
_ACTIVATIONS_ON_DISK = 5  # A GPU's update takes this much longer if its activations overflow the host's memory.
_LENGTH_SHARES = (1, 1 / 4, 1 / 16, 1 / 64)  # Real lengths are not known, so these count alike.
_OFFLOADING_INPUTS = 1.05  # This is the factor where checkpointing leaves only the layers' inputs to move.


def step_time(workload: Workload, strategy: MemoryStrategy) -> float:
    """Estimate the time of one step. The unit is one token's forward pass in a large batch."""
    profile, costs = workload.profile, _GPU if workload.is_gpu else _CPU
    frozen = workload.on_device(strategy).profile.frozen
    streaming = costs.stream * streamed_share(frozen, strategy)

    def sweep(tokens: float) -> float:
        """Return the time to go through the layers once. A GPU copies weights while it computes."""
        compute = max(tokens, costs.read)
        return max(compute, streaming) if workload.is_gpu else compute + streaming + costs.read / 2

    (rows, prefill), (completions, tokens) = workload.rollout_batch(strategy), workload.largest_micro_batch(strategy)
    rollout = math.ceil(workload.rows / rows) * sweep(prefill)
    for share in _LENGTH_SHARES:
        running = _running_rows(workload, strategy, share)
        decoding = workload.rows / running * workload.completion_tokens * sweep(running) / len(_LENGTH_SHARES)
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


def streamed_share(weights: FrozenBytes, strategy: MemoryStrategy) -> float:
    """Return the share of the weights that a pass through the layers brings to the device."""
    if strategy.weight_budget is None or strategy.weight_budget >= weights.total:
        return 0
    staying = strategy.weight_budget - 4 * weights.largest  # The rest of the budget is the window.
    return min(max(1 - staying / max(weights.total - weights.table, 1), 0), 1)


def _running_rows(workload: Workload, strategy: MemoryStrategy, share: float) -> float:
    """Return how many rows are decoded at once if completions have this share of their most tokens."""
    rows, token_bytes = workload.rollout_batch(strategy)[0], workload.profile.token_bytes
    prompt = workload.prompt_tokens / min(rows, workload.settings.batches.num_generations)
    tokens = prompt + share * workload.completion_tokens
    row_bytes = sum(size * min(tokens, window or tokens) for window, size in token_bytes.items())
    return min(rows, max(strategy.kv_cache_bytes / row_bytes, 1)) if strategy.kv_cache_bytes else rows
