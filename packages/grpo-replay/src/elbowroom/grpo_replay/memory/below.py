"""What a run keeps below the device: in host memory and on disk for a GPU, and on disk for a CPU."""

import math
from typing import NamedTuple

from ..config.optimizers import state_size
from .plan import MemoryStrategy, Workload
from .update_footprint import UpdateFootprint

_HOST_SHARE = 0.85  # offload-weights takes at most this share of the free host memory, and otherwise goes to disk.


class Below(NamedTuple):
    """The bytes in host memory and in the offload folder, by part. For a CPU, `host` is empty.

    "page cache" is for weights that are read from their checkpoint, or from pinned copies of it. It takes only
    what is left of the host's memory.
    """

    host: dict[str, int]
    disk: dict[str, int]


def optimizer_states(workload: Workload) -> float:
    """Return the size of the optimiser's state, as a multiple of the trainable weights'."""
    return state_size(workload.settings.optim, workload.settings.optim_args)


def checkpoint_bytes(workload: Workload) -> int:
    """Return the size of one checkpoint's weights and optimiser state."""
    profile, settings = workload.profile, workload.settings
    has_reference = settings.beta and (settings.sync_ref_model or (profile.is_adapted and profile.copies_reference))
    return int(profile.trainable_bytes * (1 + optimizer_states(workload) + bool(has_reference)))


def place_below(workload: Workload, strategy: MemoryStrategy) -> Below:
    """Predict where offloaded values go. The stores choose one after another, each by what is then free."""
    uses_host = workload.is_gpu and workload.settings.offload_dir is None
    below = Below({"process": workload.host_held_bytes, "rows": workload.row_bytes} if workload.is_gpu else {}, {})
    if workload.sleeping_bytes and workload.is_gpu and workload.profile.is_adapted:
        below.host["sleeping vLLM's weights"] = min(workload.profile.frozen.total, workload.vllm_bytes)
    for parts in _stores(workload, strategy):
        free = (workload.host_bytes or math.inf) - sum(below.host.values())
        (below.host if uses_host and sum(parts.values()) <= _HOST_SHARE * free else below.disk).update(parts)
    frozen = workload.profile.frozen
    if workload.profile.is_adapted and strategy.weight_budget is not None and not frozen.is_read_in_place:
        streamed = max(frozen.total - strategy.weight_budget + strategy.draft_bytes, 0)
        (below.host if uses_host and not frozen.is_fp8 else below.disk)["streamed weights"] = streamed
    if strategy.offload_activations:
        activations = UpdateFootprint(workload, strategy).offloaded_bytes
        # offload-activations fills up to half of the host's memory, and then the disk.
        on_host = int(min(activations, (workload.host_bytes or math.inf) / 2)) if workload.is_gpu else 0
        below.host.update({"activations": on_host} if on_host else {})
        below.disk["activations"] = activations - on_host
    if workload.is_gpu and (streamed := streamed_from_files(workload, strategy)):
        below.host["page cache"] = int(
            min(streamed, max((workload.host_bytes or math.inf) - sum(below.host.values()), 0))
        )
    return below


def streamed_from_files(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return the bytes of frozen weights that each pass reads through the host's page cache."""
    frozen = workload.profile.frozen
    is_in_files = frozen.is_read_in_place or frozen.is_fp8 or workload.settings.offload_dir is not None
    if not (workload.profile.is_adapted and is_in_files) or strategy.weight_budget is None:
        return 0
    return int(max(frozen.total - strategy.weight_budget + strategy.draft_bytes, 0) * frozen.link_share)


def _stores(workload: Workload, strategy: MemoryStrategy) -> list[dict[str, int]]:
    """Return the parts of each of offload-weights' stores that may go to the host or to disk, in order."""
    profile, trainable, stores = workload.profile, workload.profile.trainable_bytes, []
    if strategy.weight_budget is not None and not profile.is_adapted:
        weights = profile.streamable
        if profile.has_float32_residual:  # Then each matrix is below in float32 and in the autocast dtype.
            stored = trainable + weights.total - weights.table
        else:
            staying = strategy.weight_budget - strategy.draft_bytes - 4 * weights.largest
            stored = 0 if strategy.weight_budget >= weights.total else weights.total - max(staying, 0)
        stores.append({"weights": stored, "gradients": trainable})
    if strategy.offload_optimizer:
        if workload.settings.beta and not profile.is_adapted:
            stores.append({"reference model": trainable + profile.frozen.total})
        stores.append({"optimiser state": int(trainable * optimizer_states(workload))})
    return stores
