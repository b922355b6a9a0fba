"""The memory that an update's forward and backward take at their peak: gradients, activations and logits."""

from ..model.forward.logprobs import chunk_tokens
from .plan import MemoryStrategy, Workload

MIB = 2**20
OFFLOAD_BUDGET = 32 * MIB  # of activations that stay while the rest is offloaded

_STAGING_BYTES = 16 * MIB  # on their way to a disk


def cpu_update_parts(work: Workload, strategy: MemoryStrategy) -> dict[str, int]:
    """Each part at its own peak, since glibc does not hand one part's freed memory to the next."""
    profile, is_one_pass = work.profile, _is_one_pass(work, strategy)
    # The head's gradient is made beside that of earlier passes, and beside that of another chunk or of the embedding.
    has_parts = profile.is_tied or _scored_tokens(work, strategy) > _chunk_tokens(work, strategy)
    # A step's first backward makes the gradients as it frees the activations. A later pass holds both.
    room_for_gradients = min(_saved(work, strategy)[0], profile.trainable_bytes) if is_one_pass else 0
    return {
        "gradients": profile.trainable_bytes + (has_parts + (not is_one_pass)) * profile.head_gradient_bytes,
        "activations": cpu_activations(work, strategy) - room_for_gradients,
        "logits": 3 * 4 * _chunk_tokens(work, strategy) * profile.vocabulary,
    }


def cpu_activations(work: Workload, strategy: MemoryStrategy) -> int:
    profile, completions, (saved, layer) = work.profile, work.largest_pass(strategy)[0], _saved(work, strategy)
    # In backward, attention has a copy of the prompt's keys and values for each completion, and its gradient.
    keys = 2 * completions * work.sequence_tokens * profile.cache_width * profile.itemsize
    return saved + layer * (1 + strategy.activation_checkpointing) + keys + profile.frozen.lasting_casts


def gpu_update_parts(work: Workload, strategy: MemoryStrategy) -> dict[str, int]:
    """The fullest moment of the step's last pass. The caching allocator hands freed memory straight on."""
    profile, tokens, (saved, layer) = work.profile, work.largest_pass(strategy)[1], _saved(work, strategy)
    head, casts, is_one_pass = profile.head_gradient_bytes, profile.frozen.lasting_casts, _is_one_pass(work, strategy)
    earlier = 0 if is_one_pass else profile.trainable_bytes
    # Autocast keeps its copies of the weights through the forward. After it, only those that were saved stay.
    layer_casts = max(casts - head // 2, 0)
    keeps_layers = not (strategy.activation_checkpointing or strategy.offload_activations)
    kept = saved + layer_casts * keeps_layers
    # An offloaded layer's tensors come back one by one, unless checkpointing makes them all again.
    is_whole = keeps_layers or strategy.activation_checkpointing
    in_layer = layer + layer_casts // profile.layers if is_whole else saved
    running = _backward_buffers(work, strategy) + dequantized_bytes(work)
    hidden = (tokens + 2 * _scored_tokens(work, strategy)) * profile.width * _residual_itemsize(work)
    logits = _bytes_per_logit(work) * _chunk_tokens(work, strategy) * profile.vocabulary
    # A tied head's gradient waits for the embedding's. Another is added to that of earlier passes at once.
    waiting = head * (profile.is_tied or is_one_pass)
    moments = {
        "scoring": (earlier, saved + casts + hidden, logits),
        "the head's backward": (earlier + 3 * head // 2, kept + hidden, logits),
        "the last layer's backward": (
            earlier + waiting,
            kept + in_layer * strategy.activation_checkpointing + running,
            0,
        ),
        "the first layer's backward": (profile.trainable_bytes + waiting * (not is_one_pass), in_layer + running, 0),
        "the embedding's backward": (profile.trainable_bytes + head * (profile.is_tied + (not is_one_pass)), 0, 0),
    }
    return dict(zip(("gradients", "activations", "logits"), max(moments.values(), key=sum), strict=True))


def dequantized_bytes(work: Workload) -> int:
    """On a GPU, an FP8 layer makes a wide copy of its weight for a product with many rows."""
    profile = work.profile
    return profile.frozen.largest * profile.itemsize * 8 // 9 if work.is_gpu and profile.frozen.is_fp8 else 0


def score_bytes(work: Workload, queries: int, keys: int) -> int:
    """One layer's attention scores in float32, where they are held, or else any mask of its window."""
    profile = work.profile
    if work.shares_prompts:
        return 4 * queries * keys * profile.eager_heads * profile.has_soft_cap
    if profile.eager_heads:
        return 4 * queries * keys * profile.eager_heads
    if profile.window is None or keys <= profile.window:
        return 0
    return keys * keys if work.is_gpu else 2 * queries * keys  # On a GPU, all rows have one mask.


def _saved(work: Workload, strategy: MemoryStrategy) -> tuple[int, int]:
    """What the largest pass keeps on the device for its backward, and what one layer makes."""
    profile, tokens = work.profile, work.largest_pass(strategy)[1]
    scores = 2 * profile.layers * score_bytes(work, tokens, work.sequence_tokens)  # before and after the softmax
    # Beside a float32 residual stream, both norms save float32 too, and each projection casts its own input.
    per_token = profile.saved.per_token + 10 * profile.width * profile.layers * profile.has_wide_residual
    saved = whole = tokens * per_token + profile.saved.per_pass + profile.frozen.casts + scores
    layer = max(whole // profile.layers, int((whole - scores) * profile.saved.largest_share) + scores // profile.layers)
    if strategy.activation_checkpointing:
        saved = profile.layers * tokens * profile.width * _residual_itemsize(work)
    if strategy.offload_activations and work.is_gpu:  # The latest tensors stay, however large they are.
        latest = (
            saved // profile.layers
            if strategy.activation_checkpointing
            else 3 * tokens * profile.inner_width * profile.itemsize
        )
        saved = min(saved, OFFLOAD_BUDGET + latest)
    elif strategy.offload_activations:
        saved = min(saved, max(OFFLOAD_BUDGET, layer) + _STAGING_BYTES)
    return saved, layer


def _backward_buffers(work: Workload, strategy: MemoryStrategy) -> int:
    """The gradients that a layer's backward holds at once: in its MLP, or later in attention, when that is freed."""
    profile, (completions, tokens) = work.profile, work.largest_pass(strategy)
    in_mlp = tokens * (2 * profile.inner_width + 3 * profile.width)
    # Each completion has a copy of its prompt's keys and values, and flash attention a gradient for each query head.
    in_attention = (
        completions * work.sequence_tokens * 2 * (profile.cache_width + profile.width) + 6 * tokens * profile.width
    )
    return max(in_mlp, in_attention - 4 * tokens * profile.inner_width) * profile.itemsize


def _bytes_per_logit(work: Workload) -> int:
    """Of the tensors as wide as the vocabulary that a chunk holds at once, on a GPU."""
    if work.settings.entropy_coef:
        return 24
    return (12 if work.profile.head_gradient_bytes else 10) + 6 * work.profile.caps_logits


def _residual_itemsize(work: Workload) -> int:
    return 4 if work.profile.has_wide_residual else work.profile.itemsize


def _scored_tokens(work: Workload, strategy: MemoryStrategy) -> int:
    return work.largest_pass(strategy)[0] * work.completion_tokens


def _chunk_tokens(work: Workload, strategy: MemoryStrategy) -> int:
    return min(_scored_tokens(work, strategy), chunk_tokens(work.profile.vocabulary, is_cpu=not work.is_gpu))


def _is_one_pass(work: Workload, strategy: MemoryStrategy) -> bool:
    batches = work.memory.batches
    return work.largest_pass(strategy)[0] >= batches.per_device_train_batch_size * batches.gradient_accumulation_steps
