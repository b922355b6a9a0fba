"""The memory that an update's forward and backward take at their peak: gradients, activations and logits."""

from ..model.forward.logprobs import chunk_tokens
from ..model.forward.tiled_attention import TILE
from .plan import MemoryStrategy, Workload

MIB = 2**20
OFFLOAD_BUDGET = 32 * MIB  # This many bytes of activations stay on the device while the rest is offloaded.

_STAGING_BYTES = 16 * MIB  # This many are on their way to a disk.


class UpdateFootprint:
    """Estimates the bytes that the largest micro-batch of a workload takes under one strategy.

    Attributes:
        offloaded_bytes: The activations that leave the device if they are offloaded.
        lasting_gradients: The gradients of the layers that are on the device at once.
    """

    def __init__(self, workload: Workload, strategy: MemoryStrategy) -> None:
        self._workload = workload = workload.on_device(strategy)
        self._profile, self._spills = workload.profile, workload.streams_trainable(strategy)
        # A spilled gradient waits for the one before it. Under autocast it is made in half precision first.
        in_flight = self._profile.frozen.largest * (5 if self._profile.has_float32_residual else 2)
        self.lasting_gradients = in_flight if self._spills else self._profile.trainable_bytes
        self._checkpoints, self._offloads = strategy.activation_checkpointing, strategy.offload_activations
        self._completions, self._tokens = workload.largest_micro_batch(strategy)
        # Shorter prompts leave room for more completions.
        self._scored = min(self._tokens, strategy.micro_batch_size * workload.completion_tokens)
        self._chunk = min(self._scored, chunk_tokens(self._profile.vocabulary, is_cpu=not workload.is_gpu))
        self._residual_itemsize = 4 if self._profile.has_float32_residual else self._profile.itemsize
        self._saved, self._layer, self.offloaded_bytes = self._saved_bytes()
        batches = workload.settings.batches
        # Whether a step has several micro-batches, whose gradients add up.
        self._accumulates = (
            self._completions < batches.per_device_train_batch_size * batches.gradient_accumulation_steps
        )

    def cpu_parts(self) -> dict[str, int]:
        """Return each part at its own peak, since glibc does not hand one part's freed memory to the next."""
        profile = self._profile
        # A new gradient of the head or of a tied embedding is made beside the one that it is added to.
        head = profile.head_gradient_bytes * (self._accumulates or profile.is_tied)
        if self._spills:
            head = max(profile.head_gradient_bytes, profile.frozen.table)
        if profile.has_float32_residual or profile.itemsize < 4:  # Then each chunk makes one, and their sum waits.
            head += profile.head_gradient_bytes
        # A step's first backward makes the gradients as it frees the activations. A later micro-batch holds both.
        room_for_gradients = 0 if self._accumulates else min(self._saved, profile.trainable_bytes)
        return {
            "gradients": self.lasting_gradients + head,
            "activations": self.cpu_activations() - room_for_gradients,
            "logits": 3 * 4 * self._chunk * profile.vocabulary,
        }

    def cpu_activations(self) -> int:
        """Return the peak of the activations on a CPU, with the buffers of backward."""
        profile = self._profile
        # In backward, attention sums the gradients of keys and values from those of its tiles.
        keys = 2 * self._tokens * self._workload.settings.ranks_per_sequence * profile.cache_width * profile.itemsize
        if profile.has_soft_cap and self._workload.shares_prompts:  # A tile then holds its scores, in six forms.
            keys += 6 * 4 * profile.eager_heads * min(TILE, self._workload.sequence_tokens) ** 2
        return self._saved + self._layer * (1 + self._checkpoints) + keys + profile.frozen.lasting_casts

    def gpu_parts(self) -> dict[str, int]:
        """Return the parts at the fullest moment of the last micro-batch. A GPU's allocator reuses memory at once."""
        profile, saved, accumulates = self._profile, self._saved, self._accumulates
        head, casts, trainable = profile.head_gradient_bytes, profile.frozen.lasting_casts, profile.trainable_bytes
        earlier = trainable if accumulates else 0
        # Autocast keeps its copies of the weights through the forward. After it, only those that were saved stay.
        layer_casts = max(casts - head // 2, 0)
        kept = saved if self._checkpoints or self._offloads else saved + layer_casts
        # An offloaded layer's tensors come back one by one, unless checkpointing makes them all again.
        in_layer = saved if self._offloads and not self._checkpoints else self._layer + layer_casts // profile.layers
        running = self._backward_buffers() + dequantized_bytes(self._workload)
        hidden = (self._tokens + 2 * self._scored) * profile.width * self._residual_itemsize
        # These bytes are for the tensors as wide as the vocabulary that a chunk holds at once.
        has_bonus = self._workload.settings.entropy_coef or self._workload.settings.use_adaptive_entropy
        per_logit = 24 if has_bonus else (12 if head else 10) + 6 * profile.caps_logits
        logits = per_logit * self._chunk * profile.vocabulary
        # A tied head's gradient waits for the embedding's. Another is added to that of earlier micro-batches at once.
        waiting = head if profile.is_tied or not accumulates else 0
        moments = {
            "scoring": (earlier, saved + casts + hidden, logits),
            "the head's backward": (earlier + 3 * head // 2, kept + hidden, logits),
            "the last layer's backward": (earlier + waiting, kept + in_layer * self._checkpoints + running, 0),
            "the first layer's backward": (trainable + waiting * accumulates, in_layer + running, 0),
            "the embedding's backward": (trainable + head * (profile.is_tied + accumulates), 0, 0),
        }
        if self._spills:  # Only a gradient that is being made or downloaded is on the device.
            moments["the last layer's backward"] = (
                head + self.lasting_gradients,
                *moments["the last layer's backward"][1:],
            )
            moments["the embedding's backward"] = (
                2 * head * profile.is_tied + profile.frozen.table + self.lasting_gradients,
                0,
                0,
            )
        return dict(zip(("gradients", "activations", "logits"), max(moments.values(), key=sum), strict=True))

    def _saved_bytes(self) -> tuple[int, int, int]:
        """Return what the micro-batch keeps on the device for its backward, what one layer makes, and all it saves."""
        workload, profile, tokens, layers = self._workload, self._profile, self._tokens, self._profile.layers
        # Attention saves its scores from before and after the softmax.
        scores = 2 * layers * score_bytes(workload, tokens, workload.sequence_tokens)
        # Beside a float32 residual stream, both norms save float32 too, and each projection casts its own input.
        per_token = profile.saved.per_token + 10 * profile.width * layers * profile.has_float32_residual
        saved = tokens * per_token + profile.saved.per_micro_batch + profile.frozen.casts + scores
        layer = max(saved // layers, int((saved - scores) * profile.saved.largest_share) + scores // layers)
        if self._checkpoints:
            saved = layers * tokens * profile.width * self._residual_itemsize
        in_all = saved
        if self._offloads and workload.is_gpu:  # The latest tensors stay, however large they are.
            latest = saved // layers if self._checkpoints else 3 * tokens * profile.inner_width * profile.itemsize
            saved = min(saved, OFFLOAD_BUDGET + latest)
        elif self._offloads:
            saved = min(saved, max(OFFLOAD_BUDGET, layer) + _STAGING_BYTES)
        return saved, layer, in_all

    def _backward_buffers(self) -> int:
        """Return the gradients that a layer's backward holds at once: in its MLP, or later in its attention."""
        profile, tokens = self._profile, self._tokens
        in_mlp = tokens * (2 * profile.inner_width + 3 * profile.width)
        keys = 2 * tokens * self._workload.settings.ranks_per_sequence * profile.cache_width
        if not self._workload.shares_prompts:  # Flash attention has the keys' gradients for each query head.
            keys += 2 * tokens * profile.width
        in_attention = keys + 6 * tokens * profile.width
        return max(in_mlp, in_attention - 4 * tokens * profile.inner_width) * profile.itemsize


def dequantized_bytes(workload: Workload) -> int:
    """Return the size of the unquantized copy that an FP8 layer on a GPU makes of its weight for many rows."""
    frozen = workload.profile.frozen
    return frozen.largest * workload.profile.itemsize * 8 // 9 if workload.is_gpu and frozen.is_fp8 else 0


def score_bytes(workload: Workload, queries: int, keys: int) -> int:
    """Return the size of one layer's float32 attention scores where they are held, or else of its window's mask."""
    profile = workload.profile
    if workload.shares_prompts:
        return 0
    if profile.eager_heads:
        return 4 * queries * keys * profile.eager_heads
    if profile.window is None or keys <= profile.window:
        return 0
    return keys * keys if workload.is_gpu else 2 * queries * keys  # On a GPU, all rows have one mask.
