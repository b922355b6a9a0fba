"""The time of a step, to compare strategy by. Its unit is one token's forward, in a large batch."""

import math
from typing import NamedTuple

from .plan import MemoryStrategy, Workload


class _Costs(NamedTuple):
    read: float  # of reading all weights once, which a batch of fewer rows also takes
    stream: float  # more, where they are streamed
    offloading: float  # times a pass


_CPU = _Costs(read=16, stream=12, offloading=1.4)
_GPU = _Costs(read=200, stream=12000, offloading=2.6)
_OFFLOADING_INPUTS = 1.05  # times a pass, where checkpointing leaves only the layers' inputs to move


def step_time(work: Workload, strategy: MemoryStrategy) -> float:
    profile, frozen, costs = work.profile, work.profile.frozen, _GPU if work.is_gpu else _CPU
    used = max(frozen.total - frozen.table, 1)
    staying = used if strategy.weight_budget is None else strategy.weight_budget - 4 * frozen.largest
    streaming = costs.stream * min(max(1 - staying / used, 0), 1)

    def sweep(tokens: float) -> float:
        """Through the layers once. A GPU copies while it computes."""
        compute = max(tokens, costs.read)
        return max(compute, streaming) if work.is_gpu else compute + streaming + costs.read / 2

    (rows, prefill), (completions, tokens) = work.rollout_batch(strategy), work.largest_pass(strategy)
    rollout = math.ceil(work.rows / rows) * (sweep(prefill) + work.completion_tokens * sweep(rows))
    sweeps = (2 if profile.is_adapted else 3) + strategy.activation_checkpointing
    update = math.ceil(work.rows / completions) * sweeps * sweep(tokens) * work.memory.batches.num_iterations
    if strategy.offload_activations:
        update *= _OFFLOADING_INPUTS if strategy.activation_checkpointing else costs.offloading
    return update + (0 if work.settings.use_vllm else rollout)
