"""A step's time in seconds on a described GPU, from its peak rates. No card has checked these estimates."""

import math
from collections import defaultdict

from ..config.cards import Card
from ..inference.speculation.length import tokens_per_sweep
from .below import optimizer_states, place_below, streamed_from_files
from .plan import MemoryStrategy, Workload
from .timing import DRAFT_READS, LAYER_LAUNCHES, draft_launch_seconds, speculation, streamed_share
from .update_footprint import UpdateFootprint

# These are the shares of the peak rates that training is assumed to reach, and the host's rates in bytes a second.
_COMPUTE_SHARE, _BANDWIDTH_SHARE = 0.45, 0.7
_HOST_RATE, DISK_RATE = 10e9, 2e9

Seconds = dict[str, dict[str, float]]


def step_seconds(workload: Workload, strategy: MemoryStrategy, card: Card) -> Seconds:
    """Estimate one optimiser step with every completion at its longest. Return seconds by phase and by bound."""
    profile, settings = workload.profile, workload.settings
    weights, on_disk = workload.on_device(strategy).profile.frozen, (below := place_below(workload, strategy)).disk
    uncached = streamed_from_files(workload, strategy) - below.host.get("page cache", 0)
    flops = 1e12 * _COMPUTE_SHARE * (card.half_tflops if profile.itemsize == 2 else card.single_tflops)
    used = weights.total - weights.table + workload.on_device(strategy).profile.trainable_bytes * profile.itemsize // 4
    drafting = speculation(workload, strategy)
    seconds: Seconds = defaultdict(lambda: defaultdict(float))

    def transfer(size: float, part: str) -> dict[str, float]:
        if on_disk.get(part):
            return {"the disk": size / DISK_RATE}
        return {"the PCIe link": size / (1e9 * card.link_rate)}

    def sweep(
        phase: str, count: float, tokens: float, cache: float = 0, others: dict[str, float] | None = None
    ) -> None:
        """Add passes through the layers. Copies run beside compute, so each takes as long as its slowest part."""
        needed = drafting.costs.streamed_share(tokens) if phase == "rollout" else 1
        times = {
            "compute": 2 * profile.multiplied_weights * tokens / flops,
            "GPU memory bandwidth": (used + cache) / (1e9 * _BANDWIDTH_SHARE * card.memory_rate),
            **transfer(needed * used * weights.link_share * streamed_share(weights, strategy), "weights"),
        }
        times["the disk"] = times.get("the disk", 0) + needed * uncached / DISK_RATE
        for name, time in (others or {}).items():
            times[name] = times.get(name, 0) + time
        bound = max(times, key=times.__getitem__)
        seconds[phase][bound] += count * times[bound]

    (rows, prefill), (completions, tokens) = workload.rollout_batch(strategy), workload.largest_micro_batch(strategy)
    context = workload.prompt_tokens + workload.completion_tokens / 2
    row_cache = sum(size * min(context, window or context) for window, size in profile.token_bytes.items())
    running = min(rows, max(strategy.kv_cache_bytes / row_cache, 1)) if strategy.kv_cache_bytes else rows
    has_graphs = workload.is_paged and strategy.weight_budget is None and not strategy.speculative_tokens
    if not settings.use_vllm:
        sweep("rollout", math.ceil(workload.rows / rows), prefill)
        launches = {"Python": 0 if has_graphs else LAYER_LAUNCHES * profile.layers}
        length = drafting.expected_length(running)
        count = workload.rows / running * workload.completion_tokens / tokens_per_sweep(length, drafting.acceptance)
        sweep("rollout", count, running * (length + 1), running * row_cache, launches)
        if strategy.draft_bits:
            read = used * DRAFT_READS[strategy.draft_bits] + running * row_cache
            step = max(read / (1e9 * _BANDWIDTH_SHARE * card.memory_rate), draft_launch_seconds(workload, strategy))
            seconds["rollout"]["the draft"] += count * length * step

    batches = math.ceil(workload.rows / completions) * settings.batches.num_iterations
    moved = UpdateFootprint(workload, strategy).offloaded_bytes if strategy.offload_activations else 0
    sweep("update", batches * (strategy.activation_checkpointing + bool(settings.beta)), tokens)
    sweep("update", batches, tokens, others=transfer(moved, "activations"))
    backward = transfer(moved, "activations")
    if workload.streams_trainable(strategy):
        name, rate = ("the disk", DISK_RATE) if on_disk.get("gradients") else ("the host's CPU", _HOST_RATE)
        backward[name] = backward.get(name, 0) + 2 * profile.trainable_bytes / rate
    sweep("update", batches, tokens * (1 if profile.is_adapted else 2), others=backward)

    # A step reads the gradient for its norm and for the update, and reads and writes the weights and the state.
    touched = profile.trainable_bytes * (4 + 2 * optimizer_states(workload))
    touched *= float(settings.batches.steps_per_generation_batch)
    name, rate = "GPU memory bandwidth", 1e9 * _BANDWIDTH_SHARE * card.memory_rate
    if strategy.offload_optimizer:
        name, rate = ("the disk", DISK_RATE) if on_disk.get("optimiser state") else ("the host's CPU", _HOST_RATE)
    seconds["optimiser"][name] += touched / rate
    steps = float(settings.batches.steps_per_generation_batch)
    return {
        phase: {name: time / steps for name, time in times.items() if time} for phase, times in seconds.items() if times
    }
