"""The memory that a run takes at its peak, by part."""

from ..inference.kv_cache import GROWTH
from .plan import MemoryStrategy, Workload
from .update_footprint import MIB, cpu_activations, cpu_update_parts, dequantized_bytes, gpu_update_parts, score_bytes

_CPU_LIBRARY_BYTES = 85 * MIB  # code and buffers that come with the first real step
_NUMBA_BYTES = 80 * MIB
_CUBLAS_BYTES = 32 * MIB  # For each thread that multiplies, on Hopper and later. Earlier cards take 8 MiB.
# With the planner's headroom, these cover the simulated allocator's runs of 1.5B to 32B shapes, at up to 8k tokens.
_FRAGMENTED_BYTES, _FRAGMENTED_SHARE = 128 * MIB, 0.15
_PROBE_ROWS = 72  # of logits, that the trials of a model's attention hold at the start
_STEP_COPIES = {"adamw_torch_fused": 0, "sgd": 0, "adamw_torch": 3, "adafactor": 4}  # of a weight, as it is updated
_BITSANDBYTES_CPU_COPIES = 8
# Of a pass's activations, in the holes that freed tensors leave among them. LoRA adds in place only to a plain layer's
# output, so quantized layers leave more. Fitted to `bench_budget.py mixes`, on seeds below 200.
_KEPT_SHARE, _KEPT_SHARE_IN_FP8 = 0.4, 0.65


def memory_parts(work: Workload, strategy: MemoryStrategy) -> dict[str, int]:
    """The parts of the phase that takes the most."""
    return max(memory_by_phase(work, strategy).values(), key=lambda parts: sum(parts.values()))


def memory_by_phase(work: Workload, strategy: MemoryStrategy) -> dict[str, dict[str, int]]:
    """What each phase of a run holds at its peak, by part."""
    profile, settings, frozen = work.profile, work.settings, work.profile.frozen
    states = {"sgd": 0, "adafactor": 0.1}.get(settings.optim, 0.5 if "8bit" in settings.optim else 2)
    reference = profile.trainable_bytes if settings.beta and profile.copies_reference else 0
    models = {
        "process": work.held_bytes,
        "frozen weights": min(frozen.total, strategy.weight_budget or frozen.total),
        "trainable weights": profile.trainable_bytes,
        "reward models": work.reward_bytes,
    }
    lasting = models | {
        "libraries": _libraries(work),
        "optimiser state": int(profile.trainable_bytes * states),
        "reference model": reference,
        "sampler's weights": profile.trainable_bytes * settings.async_grpo,
    }
    update = gpu_update_parts(work, strategy) if work.is_gpu else cpu_update_parts(work, strategy)
    sampling = {"rollout": max(0 if settings.use_vllm else _rollout(work, strategy), work.scoring_bytes)}
    stepping = {"gradients": profile.trainable_bytes, "optimiser's step": _optimizer_step(work)}
    beside = sampling if settings.async_grpo else {}
    loading = models | {"loading": frozen.loading}
    if frozen.is_fp8 and strategy.weight_budget is not None:  # its weights wait in a file until then
        loading["frozen weights"] = 0
    before_policy = {name: models[name] for name in ("process", "reward models")} | {
        "loading": work.reward_loading_bytes
    }
    return {
        "loading rewards": before_policy,
        "loading": loading,
        "update": lasting | update | beside,
        "rollout": lasting | sampling,
        "optimiser": lasting | stepping | beside,
        "probes": lasting | {"logits": _PROBE_ROWS * 4 * profile.vocabulary},
    }


def kept_by_allocator(work: Workload, strategy: MemoryStrategy) -> int:
    """By glibc, until a budget has it give that back."""
    whole_weights = work.profile.saved.per_pass + work.profile.frozen.casts  # they are mapped apart
    whole_weights *= not strategy.activation_checkpointing
    share = _KEPT_SHARE_IN_FP8 if work.profile.frozen.is_fp8 else _KEPT_SHARE
    return int(share * max(cpu_activations(work, strategy) - whole_weights, 0))


def gpu_fragmentation(work: Workload, parts: dict[str, int]) -> int:
    """Room for what PyTorch's allocator has reserved and cannot use, as a live tensor lies in the same segment."""
    changing = sum(parts.get(name, 0) for name in ("activations", "logits", "rollout"))
    # A trainable head's gradient needs one block, which no hole may fit.
    return _FRAGMENTED_BYTES + int(_FRAGMENTED_SHARE * changing) + work.profile.head_gradient_bytes


def _libraries(work: Workload) -> int:
    if work.is_gpu:  # The threads are the trainer's, autograd's and any producer's.
        return _CUBLAS_BYTES * (2 + work.settings.async_grpo)
    return _CPU_LIBRARY_BYTES + _NUMBA_BYTES * work.profile.frozen.is_fp8


def _optimizer_step(work: Workload) -> int:
    if work.is_gpu and work.settings.optim == "adamw_torch":  # it takes all weights at once there
        return work.profile.trainable_bytes
    copies = _STEP_COPIES.get(work.settings.optim, 0 if work.is_gpu else _BITSANDBYTES_CPU_COPIES)
    return copies * work.profile.largest_trainable


def _rollout(work: Workload, strategy: MemoryStrategy) -> int:
    profile, (rows, prefill) = work.profile, work.rollout_batch(strategy)
    prompts = prefill if work.shares_prompts else rows * work.prompt_tokens
    room = work.completion_tokens + -work.completion_tokens % GROWTH
    sizes = profile.shared_cache if work.shares_prompts else profile.own_cache
    per_token, per_row = sizes or (profile.layers * profile.cache_width * profile.itemsize, 0)
    cache = (prompts + rows * room) * per_token + rows * per_row
    reading = prefill * (3 * profile.inner_width + 4 * profile.width) * profile.itemsize
    reading += 4 * score_bytes(work, prefill, work.prompt_tokens)
    drawing = rows * profile.vocabulary * 28  # five tensors of float32, and a running sum in float64
    # Autocast keeps its copy of the trainable weights for as long as a rollout lasts.
    return cache + profile.frozen.lasting_casts + max(reading + dequantized_bytes(work), drawing)
