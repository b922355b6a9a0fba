"""The memory that a run takes at its peak, by part."""

from ..logprobs import chunk_tokens
from ..model.prompt_cache import GROWTH
from .plan import Choices, Workload

MIB = 2**20
OFFLOAD_BUDGET = 32 * MIB  # of activations that stay while the rest is offloaded
CUDA_BYTES = 768 * MIB  # for its context and libraries, which PyTorch's allocator does not see

_CPU_LIBRARY_BYTES = 85 * MIB  # code and buffers that come with the first real step
_NUMBA_BYTES = 80 * MIB
_STAGING_BYTES = 16 * MIB  # on their way to a disk
_TRIAL_ROWS = 72  # of logits, that the trials of a model's attention hold at the start
_STEP_COPIES = {"adamw_torch_fused": 0, "sgd": 0, "adamw_torch": 3, "adafactor": 4}  # of a weight, as it is updated
_BITSANDBYTES_CPU_COPIES = 8
# Of a pass's activations, in the holes that freed tensors leave among them. LoRA adds in place only to a plain layer's
# output, so quantized layers leave more. Fitted to `bench_budget.py mixes`, on seeds below 200.
_KEPT_SHARE, _KEPT_SHARE_IN_FP8 = 0.4, 0.65


def memory_parts(work: Workload, choices: Choices) -> dict[str, int]:
    """What lasts, and the largest phase."""
    facts, config, frozen = work.facts, work.config, work.facts.frozen
    states = {"sgd": 0, "adafactor": 0.1}.get(config.optim, 0.5 if "8bit" in config.optim else 2)
    reference = facts.trainable_bytes + frozen.total if config.beta and not facts.is_adapted else 0
    models = {
        "process": work.held_bytes + CUDA_BYTES * work.is_gpu,
        "frozen weights": min(frozen.total, choices.weight_budget or frozen.total),
        "trainable weights": facts.trainable_bytes,
        "reward models": work.reward_bytes,
    }
    lasting = models | {
        "libraries": 0 if work.is_gpu else _CPU_LIBRARY_BYTES + _NUMBA_BYTES * frozen.is_fp8,
        "optimiser state": int(facts.trainable_bytes * states),
        "reference model": reference,
        "sampler's weights": facts.trainable_bytes * config.async_grpo,
    }
    update = {
        "gradients": _gradients(work, choices),
        "activations": _activations(work, choices) - _room_for_gradients(work, choices),
        "logits": _logits(work, choices),
    }
    sampling = {"rollout": max(0 if config.use_vllm else _rollout(work, choices), work.scoring_bytes)}
    stepping = {"gradients": facts.trainable_bytes, "optimiser's step": _optimizer_step(work)}
    phases = [update | sampling, stepping | sampling] if config.async_grpo else [update, sampling, stepping]
    phases.append({"logits": _TRIAL_ROWS * 4 * facts.vocabulary})
    loading = models | {"loading": frozen.loading}
    if frozen.is_fp8 and choices.weight_budget is not None:  # its weights wait in a file until then
        loading["frozen weights"] = 0
    before_policy = {name: models[name] for name in ("process", "reward models")} | {
        "loading": work.reward_loading_bytes
    }
    return max(before_policy, loading, *(lasting | phase for phase in phases), key=lambda parts: sum(parts.values()))


def kept_by_allocator(work: Workload, choices: Choices) -> int:
    """By glibc, until a budget has it give that back."""
    whole_weights = work.facts.saved.per_pass + work.facts.frozen.casts  # they are mapped apart
    whole_weights *= not choices.activation_checkpointing
    share = _KEPT_SHARE_IN_FP8 if work.facts.frozen.is_fp8 else _KEPT_SHARE
    return int(share * max(_activations(work, choices) - whole_weights, 0))


def _optimizer_step(work: Workload) -> int:
    if work.is_gpu and work.config.optim == "adamw_torch":  # it takes all weights at once there
        return work.facts.trainable_bytes
    copies = _STEP_COPIES.get(work.config.optim, 0 if work.is_gpu else _BITSANDBYTES_CPU_COPIES)
    return copies * work.facts.largest_trainable


def _scores(work: Workload, queries: int, keys: int) -> int:
    """One layer's attention scores in float32, where they are held. Fused, a model's own attention has a mask."""
    if work.shares_prompts:
        return 4 * queries * keys * work.facts.eager_heads * work.facts.has_soft_cap
    return 4 * queries * keys * work.facts.eager_heads if work.facts.eager_heads else 2 * queries * keys


def _saved(work: Workload, choices: Choices) -> tuple[int, int]:
    """What the largest pass keeps on the device for its backward, and what one layer makes."""
    facts, tokens = work.facts, work.largest_pass(choices)[1]
    scores = 2 * facts.layers * _scores(work, tokens, work.sequence_tokens)  # before and after the softmax
    saved = whole = tokens * facts.saved.per_token + facts.saved.per_pass + facts.frozen.casts + scores
    if choices.activation_checkpointing:
        saved = facts.layers * tokens * facts.width * facts.itemsize
    if choices.offload_activations:
        saved = min(saved, max(OFFLOAD_BUDGET, whole // facts.layers) + _STAGING_BYTES)
    return saved, whole // facts.layers


def _is_one_pass(work: Workload, choices: Choices) -> bool:
    config = work.config
    return work.largest_pass(choices)[0] >= config.per_device_train_batch_size * config.gradient_accumulation_steps


def _room_for_gradients(work: Workload, choices: Choices) -> int:
    """A step's first backward makes the gradients as it frees the activations. A later pass holds both."""
    return min(_saved(work, choices)[0], work.facts.trainable_bytes) if _is_one_pass(work, choices) else 0


def _gradients(work: Workload, choices: Choices) -> int:
    """The head's is made beside that of earlier passes, and beside that of another chunk or of the embedding."""
    facts, tokens = work.facts, work.largest_pass(choices)[0] * work.completion_tokens
    has_parts = facts.is_tied or tokens > chunk_tokens(facts.vocabulary, is_cpu=not work.is_gpu)
    return facts.trainable_bytes + (has_parts + (not _is_one_pass(work, choices))) * facts.head_gradient_bytes


def _activations(work: Workload, choices: Choices) -> int:
    facts, completions, (saved, layer) = work.facts, work.largest_pass(choices)[0], _saved(work, choices)
    # In backward, attention has a copy of the prompt's keys and values for each completion, and its gradient.
    keys = 2 * completions * work.sequence_tokens * facts.cache_width * facts.itemsize
    return saved + layer * (1 + choices.activation_checkpointing) + keys + facts.frozen.lasting_casts


def _logits(work: Workload, choices: Choices) -> int:
    facts, tokens = work.facts, work.largest_pass(choices)[0] * work.completion_tokens
    return 3 * 4 * min(tokens, chunk_tokens(facts.vocabulary, is_cpu=not work.is_gpu)) * facts.vocabulary


def _rollout(work: Workload, choices: Choices) -> int:
    facts, (rows, prefill) = work.facts, work.rollout_batch(choices)
    prompts = prefill if work.shares_prompts else rows * work.prompt_tokens
    room = work.completion_tokens + -work.completion_tokens % GROWTH
    cache = (prompts + rows * room) * facts.layers * facts.cache_width * facts.itemsize
    reading = prefill * (3 * facts.inner_width + 4 * facts.width) * facts.itemsize
    reading += 4 * _scores(work, prefill, work.prompt_tokens)
    drawing = rows * facts.vocabulary * 28  # five tensors of float32, and a running sum in float64
    return cache + max(reading, drawing)
