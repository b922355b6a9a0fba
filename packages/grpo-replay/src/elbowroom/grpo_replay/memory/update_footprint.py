"""The memory that an update's forward and backward take at their peak: gradients, activations and logits."""

from ..logprobs import chunk_tokens
from .plan import Choices, Workload

MIB = 2**20
OFFLOAD_BUDGET = 32 * MIB  # of activations that stay while the rest is offloaded

_STAGING_BYTES = 16 * MIB  # on their way to a disk


def cpu_update_parts(work: Workload, choices: Choices) -> dict[str, int]:
    """Each part at its own peak, since glibc does not hand one part's freed memory to the next."""
    facts, is_one_pass = work.facts, _is_one_pass(work, choices)
    # The head's gradient is made beside that of earlier passes, and beside that of another chunk or of the embedding.
    has_parts = facts.is_tied or _scored_tokens(work, choices) > _chunk_tokens(work, choices)
    # A step's first backward makes the gradients as it frees the activations. A later pass holds both.
    room_for_gradients = min(_saved(work, choices)[0], facts.trainable_bytes) if is_one_pass else 0
    return {
        "gradients": facts.trainable_bytes + (has_parts + (not is_one_pass)) * facts.head_gradient_bytes,
        "activations": cpu_activations(work, choices) - room_for_gradients,
        "logits": 3 * 4 * _chunk_tokens(work, choices) * facts.vocabulary,
    }


def cpu_activations(work: Workload, choices: Choices) -> int:
    facts, completions, (saved, layer) = work.facts, work.largest_pass(choices)[0], _saved(work, choices)
    # In backward, attention has a copy of the prompt's keys and values for each completion, and its gradient.
    keys = 2 * completions * work.sequence_tokens * facts.cache_width * facts.itemsize
    return saved + layer * (1 + choices.activation_checkpointing) + keys + facts.frozen.lasting_casts


def gpu_update_parts(work: Workload, choices: Choices) -> dict[str, int]:
    """The fullest moment of the step's last pass. The caching allocator hands freed memory straight on."""
    facts, tokens, (saved, layer) = work.facts, work.largest_pass(choices)[1], _saved(work, choices)
    head, casts, is_one_pass = facts.head_gradient_bytes, facts.frozen.lasting_casts, _is_one_pass(work, choices)
    earlier = 0 if is_one_pass else facts.trainable_bytes
    # Autocast keeps its copies of the weights through the forward. After it, only those that were saved stay.
    layer_casts = max(casts - head // 2, 0)
    keeps_layers = not (choices.activation_checkpointing or choices.offload_activations)
    kept = saved + layer_casts * keeps_layers
    # An offloaded layer's tensors come back one by one, unless checkpointing makes them all again.
    is_whole = keeps_layers or choices.activation_checkpointing
    in_layer = layer + layer_casts // facts.layers if is_whole else saved
    running = _backward_buffers(work, choices) + dequantized_bytes(work)
    hidden = (tokens + 2 * _scored_tokens(work, choices)) * facts.width * _residual_itemsize(work)
    logits = _bytes_per_logit(work) * _chunk_tokens(work, choices) * facts.vocabulary
    # A tied head's gradient waits for the embedding's. Another is added to that of earlier passes at once.
    waiting = head * (facts.is_tied or is_one_pass)
    moments = {
        "scoring": (earlier, saved + casts + hidden, logits),
        "the head's backward": (earlier + 3 * head // 2, kept + hidden, logits),
        "the last layer's backward": (
            earlier + waiting,
            kept + in_layer * choices.activation_checkpointing + running,
            0,
        ),
        "the first layer's backward": (facts.trainable_bytes + waiting * (not is_one_pass), in_layer + running, 0),
        "the embedding's backward": (facts.trainable_bytes + head * (facts.is_tied + (not is_one_pass)), 0, 0),
    }
    return dict(zip(("gradients", "activations", "logits"), max(moments.values(), key=sum), strict=True))


def dequantized_bytes(work: Workload) -> int:
    """On a GPU, an FP8 layer makes a wide copy of its weight for a product with many rows."""
    facts = work.facts
    return facts.frozen.largest * facts.itemsize * 8 // 9 if work.is_gpu and facts.frozen.is_fp8 else 0


def score_bytes(work: Workload, queries: int, keys: int) -> int:
    """One layer's attention scores in float32, where they are held, or else any mask of its window."""
    facts = work.facts
    if work.shares_prompts:
        return 4 * queries * keys * facts.eager_heads * facts.has_soft_cap
    if facts.eager_heads:
        return 4 * queries * keys * facts.eager_heads
    if facts.window is None or keys <= facts.window:
        return 0
    return keys * keys if work.is_gpu else 2 * queries * keys  # On a GPU, all rows have one mask.


def _saved(work: Workload, choices: Choices) -> tuple[int, int]:
    """What the largest pass keeps on the device for its backward, and what one layer makes."""
    facts, tokens = work.facts, work.largest_pass(choices)[1]
    scores = 2 * facts.layers * score_bytes(work, tokens, work.sequence_tokens)  # before and after the softmax
    # Beside a float32 residual stream, both norms save float32 too, and each projection casts its own input.
    per_token = facts.saved.per_token + 10 * facts.width * facts.layers * facts.has_wide_residual
    saved = whole = tokens * per_token + facts.saved.per_pass + facts.frozen.casts + scores
    layer = max(whole // facts.layers, int((whole - scores) * facts.saved.largest_share) + scores // facts.layers)
    if choices.activation_checkpointing:
        saved = facts.layers * tokens * facts.width * _residual_itemsize(work)
    if choices.offload_activations and work.is_gpu:  # The latest tensors stay, however large they are.
        latest = (
            saved // facts.layers
            if choices.activation_checkpointing
            else 3 * tokens * facts.inner_width * facts.itemsize
        )
        saved = min(saved, OFFLOAD_BUDGET + latest)
    elif choices.offload_activations:
        saved = min(saved, max(OFFLOAD_BUDGET, layer) + _STAGING_BYTES)
    return saved, layer


def _backward_buffers(work: Workload, choices: Choices) -> int:
    """The gradients that a layer's backward holds at once: in its MLP, or later in attention, when that is freed."""
    facts, (completions, tokens) = work.facts, work.largest_pass(choices)
    in_mlp = tokens * (2 * facts.inner_width + 3 * facts.width)
    # Each completion has a copy of its prompt's keys and values, and flash attention a gradient for each query head.
    in_attention = completions * work.sequence_tokens * 2 * (facts.cache_width + facts.width) + 6 * tokens * facts.width
    return max(in_mlp, in_attention - 4 * tokens * facts.inner_width) * facts.itemsize


def _bytes_per_logit(work: Workload) -> int:
    """Of the tensors as wide as the vocabulary that a chunk holds at once, on a GPU."""
    if work.config.entropy_coef:
        return 24
    return (12 if work.facts.head_gradient_bytes else 10) + 6 * work.facts.caps_logits


def _residual_itemsize(work: Workload) -> int:
    return 4 if work.facts.has_wide_residual else work.facts.itemsize


def _scored_tokens(work: Workload, choices: Choices) -> int:
    return work.largest_pass(choices)[0] * work.completion_tokens


def _chunk_tokens(work: Workload, choices: Choices) -> int:
    return min(_scored_tokens(work, choices), chunk_tokens(work.facts.vocabulary, is_cpu=not work.is_gpu))


def _is_one_pass(work: Workload, choices: Choices) -> bool:
    config = work.config
    return work.largest_pass(choices)[0] >= config.per_device_train_batch_size * config.gradient_accumulation_steps
