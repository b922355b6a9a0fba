"""The memory that a run takes at its peak, by part."""

from ..inference.capacity import FEWEST_DRAWN, PREFILL_TOKENS
from ..inference.paged_attention import GATHERED_TOKENS
from ..inference.speculation.length import MOST_DRAFTED
from .below import optimizer_states
from .plan import MemoryStrategy, Workload
from .update_footprint import MIB, UpdateFootprint, dequantized_bytes, score_bytes

_CPU_LIBRARY_BYTES = 85 * MIB  # This is the code and the buffers that come with the first real step.
_NUMBA_BYTES = 80 * MIB
# numba never frees what it takes to compile. A run compiles if it is the machine's first, or has no cache to write.
_COMPILED_ROLLOUT_BYTES, _COMPILED_FP8_BYTES = 50 * MIB, 20 * MIB
_CUBLAS_BYTES = 32 * MIB  # Each thread that multiplies takes this on Hopper and later, and 8 MiB before.
# With the planner's headroom, these cover the simulated allocator's runs of 1.5B to 32B shapes, at up to 8k tokens.
_FRAGMENTED_BYTES, _FRAGMENTED_SHARE = 128 * MIB, 0.15
_PROBE_ROWS = 72  # The probes of a model's attention hold this many rows of logits at the start.
# An optimiser holds this many copies of a weight while it updates it.
_STEP_COPIES = {"adamw_torch_fused": 0, "sgd": 0, "adamw_torch": 3, "adafactor": 4}
_BITSANDBYTES_CPU_COPIES = 8
_PIECES_BYTES = 40 * MIB  # Offloaded gradients and optimiser state pass through buffers of this size.
# The holes that freed tensors leave take this share of a micro-batch's activations. LoRA adds in place only to a
# plain layer's output, so quantized layers leave more. Both are fitted to `bench_budget.py mixes`, seeds below 200.
_KEPT_SHARE, _KEPT_SHARE_IN_FP8 = 0.4, 0.65


def memory_by_phase(workload: Workload, strategy: MemoryStrategy) -> dict[str, dict[str, int]]:
    """Return the bytes that each phase of a run holds at its peak, by part."""
    reference, saving = _reference(workload, strategy), _saving(workload, strategy)
    workload, spills = workload.on_device(strategy), workload.streams_trainable(strategy)
    profile, settings, frozen = workload.profile, workload.settings, workload.profile.frozen
    states = 0 if strategy.offload_optimizer else optimizer_states(workload)
    models = {
        "process": workload.held_bytes,
        "weights" if spills else "frozen weights": min(frozen.total, strategy.weight_budget or frozen.total),
        "trainable weights": profile.trainable_bytes,
        "reward models": workload.reward_bytes,
    }
    lasting = models | {
        "libraries": _libraries(workload, strategy),
        "rows": 0 if workload.is_gpu else workload.row_bytes,
        "images": _held_images(workload),
        "optimiser state": int(profile.trainable_bytes * states),
        "reference model": reference,
        "vLLM": workload.vllm_bytes - workload.sleeping_bytes,
        "sampler's weights": profile.trainable_bytes * settings.async_grpo,
    }
    footprint = UpdateFootprint(workload, strategy)
    update = footprint.gpu_parts() if workload.is_gpu else footprint.cpu_parts()
    sampling = _vllm_rollout(workload) if settings.use_vllm else _rollout(workload, strategy)
    scoring = {"reward models' activations": workload.scoring_bytes}
    stepping = {"gradients": profile.trainable_bytes, "optimiser's step": _optimizer_step(workload, strategy)}
    encoding, tower_update = _tower(workload, strategy)
    beside = sampling | scoring | encoding if settings.async_grpo else {}
    loading = models | {"loading": frozen.loading}
    if frozen.is_fp8 and strategy.weight_budget is not None:  # The weights wait in a file until they are streamed.
        loading["frozen weights"] = 0
    before_policy = {"process": workload.held_bytes, "reward models": workload.reward_bytes}
    return {
        "loading rewards": before_policy | {"loading": workload.reward_loading_bytes},
        "loading": loading,
        "update": lasting | update | beside,
        "tower's update": lasting | {"gradients": footprint.lasting_gradients} | tower_update | beside,
        "encoding": lasting | encoding,
        "rollout": lasting | sampling | (encoding if workload.has_tool_images else {}),
        "copying for the draft": lasting | {"copying": _draft_copying(workload, strategy)},
        "rewards": lasting | scoring,
        "optimiser": lasting | stepping | beside,
        "saving": lasting | {"saving": saving},
        "probes": lasting | {"logits": _PROBE_ROWS * 4 * profile.vocabulary},
    }


def kept_by_allocator(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return the freed bytes that glibc keeps, until a budget makes it give them back."""
    workload = workload.on_device(strategy)
    frozen, activations = workload.profile.frozen, UpdateFootprint(workload, strategy).cpu_activations()
    if not strategy.activation_checkpointing:  # Tensors as large as weights are mapped apart, and leave no holes.
        activations -= workload.profile.saved.per_micro_batch + frozen.casts
    return int((_KEPT_SHARE_IN_FP8 if frozen.is_fp8 else _KEPT_SHARE) * max(activations, 0))


def gpu_fragmentation(workload: Workload, parts: dict[str, int]) -> int:
    """Estimate what PyTorch's allocator has reserved and cannot use, as a live tensor lies in the same segment."""
    changing = sum(size for name, size in parts.items() if name.endswith(("activations", "logits", "rollout", "tower")))
    # A trainable head's gradient needs one block, which no hole may fit.
    return _FRAGMENTED_BYTES + int(_FRAGMENTED_SHARE * changing) + workload.profile.head_gradient_bytes


def _held_images(workload: Workload) -> int:
    """Return what the prompts' images take between steps. On a GPU that is only one micro-batch's features."""
    tower, size = workload.profile.tower, workload.images
    if tower is None:
        return 0
    # A micro-batch has its features, their copy in the embeddings' order, and the gradients of both.
    in_use = 4 * tower.feature_bytes(size) * workload.settings.batches.per_device_train_batch_size
    in_use //= workload.rows_per_prompt if workload.shares_prompts else 1
    if workload.is_gpu:
        return in_use
    pixels = 2 * workload.prompts * tower.pixel_bytes(size) if tower.trains else 0
    return in_use + pixels + workload.held_images * (tower.feature_bytes(size) + 8 * size.pixels)


def _tower(workload: Workload, strategy: MemoryStrategy) -> tuple[dict[str, int], dict[str, int]]:
    """Return the peaks of reading one prompt's images, and of the vision tower's backward."""
    tower, sizes = workload.profile.tower, (workload.images, workload.is_gpu, workload.profile.itemsize)
    if tower is None:
        return {}, {}
    processing = 0 if workload.is_gpu else tower.processing_bytes(workload.images)
    backward = tower.backward_bytes(*sizes, strategy.activation_checkpointing) if tower.trains else 0
    # A step that trains on older images processes and encodes them again.
    encoding = processing + tower.forward_bytes(*sizes)
    return {"vision tower": encoding}, {"vision tower's activations": max(backward, encoding) * tower.trains}


def _libraries(workload: Workload, strategy: MemoryStrategy) -> int:
    if workload.is_gpu:  # The trainer, autograd and any producer have one each, and CUDA graphs one for each thread.
        has_graphs = workload.is_paged and strategy.weight_budget is None and not workload.settings.use_vllm
        return _CUBLAS_BYTES * (2 + has_graphs + (1 + has_graphs) * workload.settings.async_grpo)
    compiled = _COMPILED_ROLLOUT_BYTES * workload.uses_cpu_kernels(strategy)
    compiled += _COMPILED_FP8_BYTES * workload.profile.frozen.is_fp8
    return _CPU_LIBRARY_BYTES + _NUMBA_BYTES * bool(compiled) + compiled + _PIECES_BYTES * strategy.offload_optimizer


def _reference(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return what the KL reference holds on the device. If it is streamed, that is its head and a window."""
    profile = workload.profile
    if not (workload.settings.beta and profile.copies_reference):
        return 0
    if profile.is_adapted or not strategy.offload_optimizer:
        return profile.trainable_bytes
    weights = profile.streamable
    # The reference is in float32 even where the policy's matrices are streamed in the autocast dtype.
    return min(weights.head + 4 * weights.largest + MIB, weights.total) * (2 if profile.has_float32_residual else 1)


def _saving(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return what saving or resuming holds if values are offloaded: the largest tensor, and a shard of the model."""
    profile = workload.profile
    if not strategy.offload_optimizer:
        return 0
    if workload.is_gpu or not workload.streams_trainable(strategy):
        return profile.largest_trainable
    shard = max(profile.trainable_bytes // 16, 64 * MIB)
    return profile.largest_trainable + shard + 4 * profile.streamable.largest


def _optimizer_step(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return the size of the temporary tensors of the optimiser's step."""
    if strategy.offload_optimizer:
        return 0
    if workload.is_gpu and workload.settings.optim == "adamw_torch":  # There it updates all weights at once.
        return workload.profile.trainable_bytes
    copies = _STEP_COPIES.get(workload.settings.optim, 0 if workload.is_gpu else _BITSANDBYTES_CPU_COPIES)
    return copies * workload.profile.largest_trainable


def _forward_bytes(workload: Workload, tokens: int) -> int:
    """Return what a forward pass with no gradient holds in a layer, apart from attention."""
    profile = workload.profile
    return tokens * (3 * profile.inner_width + 4 * profile.width) * profile.itemsize + dequantized_bytes(workload)


def _draft_copying(workload: Workload, strategy: MemoryStrategy) -> int:
    """Return what quantizing the largest matrix holds: it in float32, its codes, and those as the packer takes them."""
    draft = workload.profile.draft
    return draft.largest_matrix * (6 if workload.is_gpu else 9) + 8 * MIB if draft and strategy.draft_bits else 0


def _vllm_rollout(workload: Workload) -> dict[str, int]:
    """Return any colocated vLLM's memory, with the larger of a weight on its way there and the check's forward pass."""
    profile = workload.profile
    checking = _forward_bytes(workload, workload.prompt_tokens) + _PROBE_ROWS * 4 * profile.vocabulary
    return {"vLLM": workload.vllm_bytes, "KV cache": 0, "rollout": max(checking, 3 * profile.streamable.largest)}


def _rollout(workload: Workload, strategy: MemoryStrategy) -> dict[str, int]:
    """Return the peak of a local rollout: its KV cache, and what a prefill or a decode step holds beside it."""
    profile, (rows, prefill) = workload.profile, workload.rollout_batch(strategy)
    per_token, per_row = profile.model_cache or (profile.layers * profile.cache_width * profile.itemsize, 0)
    # Sampling holds up to seven float32 tensors. For top-p, a GPU also sorts the whole vocabulary.
    is_drafting = strategy.speculative_tokens != 0 and workload.can_speculate
    drawing = (
        max(rows, FEWEST_DRAWN * is_drafting)
        * profile.vocabulary
        * (48 if workload.is_gpu and workload.settings.top_p < 1 else 28)
    )
    if workload.is_paged:
        capacity, layer_bytes = workload.cache_capacity(strategy), profile.cache_width * profile.itemsize
        # A step works on a copy of its rows' recurrent states.
        cache = capacity.page_bytes(profile.token_bytes) + (capacity.slots + 1 + 2 * rows) * per_row
        most = PREFILL_TOKENS["cuda" if workload.is_gpu else "cpu"]
        prefill = max(min(prefill + workload.completion_tokens, most), workload.sequence_tokens if per_row else 0)
        attending = 2 * workload.sequence_tokens * layer_bytes  # A prefill copies one layer's cached tokens.
        if is_drafting:  # Each drafted token is checked as a row of its own.
            checked = min(rows * (1 + (strategy.speculative_tokens or MOST_DRAFTED)), max(most, rows))
            prefill, attending = max(prefill, checked), max(attending, 16 * checked * profile.width)
            if profile.draft and strategy.draft_bits and workload.is_gpu:  # A matrix in 8 bits is widened to be used.
                attending += profile.draft.largest_matrix * profile.itemsize
        if not (workload.is_gpu or workload.uses_cpu_kernels(strategy)):
            drawing += (
                3 * layer_bytes * max(min(rows * workload.sequence_tokens, GATHERED_TOKENS), workload.sequence_tokens)
            )
    else:
        cache = rows * (workload.sequence_tokens * per_token + per_row)
        attending = 4 * score_bytes(workload, prefill, workload.prompt_tokens)
    reading = _forward_bytes(workload, prefill) + attending
    # CUDA graphs have a memory pool of their own. Autocast keeps its copy of the trainable weights until the end.
    working = reading + drawing if workload.is_gpu and workload.is_paged else max(reading, drawing)
    return {"KV cache": cache, "rollout": profile.frozen.lasting_casts + working}
