"""Running the model over the paged KV cache: from tokens, positions and page tables to logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..model.forward.attention import Scoring, suits_triton
from ..model.policy import Policy
from ..model.uploads import upload
from ..model.vision.placement import image_inputs
from .capacity import Capacity
from .decode_batch import DecodeBatch
from .kv_cache import LayerShapes, allocate_pools
from .paged_attention import DecodeKernel, PrefillAttention, gathering_attention, store_new_tokens
from .scheduler import Chunk, Span
from .states import StateCache, StateSlots


@dataclass(frozen=True)
class CacheLayout:
    """What a model caches, as a probe has found it.

    Attributes:
        layers: Its attention layers.
        states: Its recurrent states for one row, or None if it has none.
        keyword: The argument under which its forward takes those.
        can_continue: Whether it can read several tokens after cached ones.
    """

    layers: LayerShapes
    states: StateCache | None = None
    keyword: str = ""
    can_continue: bool = True


class ModelRunner:
    """Owns one rollout's KV cache. It must be used inside `Policy.running`, with our attention.

    Attributes:
        reads_whole_tables: Whether a decode step's cost follows the width of the page tables, and not the lengths.
    """

    def __init__(self, policy: Policy, layout: CacheLayout, capacity: Capacity, cpu_kernels: bool) -> None:
        self._model, self._head, self._device, self._layout = policy.model, policy.head, policy.device, layout
        self._kernels = [_decode_kernel(layout.layers, index, cpu_kernels) for index in range(len(layout.layers))]
        self.reads_whole_tables = gathering_attention in self._kernels
        keys_by_width = self._device.type == "cpu" and not self.reads_whole_tables
        self._pools = allocate_pools(layout.layers, capacity, keys_by_width)
        self._states = None if layout.states is None else StateSlots(layout.states, capacity.slots)

    def prefill(self, chunks: Sequence[Chunk]) -> None:
        """Add the chunks' tokens to the cache, in one forward pass. A model with recurrent layers takes one chunk."""
        tokens = [token for chunk in chunks for token in (*chunk.reread, *chunk.token_ids)]
        positions = [position for chunk in chunks for position in chunk.positions]
        by_window = {window: PrefillAttention(chunks, window, self._device) for window in chunks[0].span.pages}
        pools = iter(self._pools)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return by_window[scoring.window](query, key, value, scoring, next(pools))

        inputs = self._inputs(upload([tokens], self._device), upload([positions], self._device), attend)
        if self._states is not None:
            span, prefix = chunks[0].span, chunks[0].prefix
            slot = upload([span.slot], self._device)
            if prefix is not None:
                self.start_suffix(prefix, span)
            states = self._states.read(slot) if positions[0] else StateCache(config=self._model.config)
            inputs[self._layout.keyword] = states
        runs = [[(chunk.images, chunk.positions) for chunk in chunks]]
        with image_inputs(self._model, runs, makes_mask=False) as for_images:
            self._head.run(self._model, lambda hidden: hidden[:, :1], **inputs | for_images)
        if self._states is not None:
            self._states.write(slot, states)

    def start_suffix(self, prefix: Span, suffix: Span) -> None:
        """Give a suffix that is still empty the recurrent state at the end of its prefix."""
        if self._states is not None and not suffix.length:
            self._states.fork(prefix.slot if prefix.length else None, suffix.slot)

    def decode(self, batch: DecodeBatch) -> Tensor:
        """Add each row's newest token to the cache, and return the logits for the next, [rows, vocabulary]."""
        layers = zip(self._kernels, self._pools, strict=True)

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            kernel, pool = next(layers)
            return kernel(query.squeeze(2), key.squeeze(2), value.squeeze(2), scoring, pool, batch).unsqueeze(1)

        inputs = self._decode_inputs(batch, attend)
        if self._states is not None:
            inputs[self._layout.keyword] = states = self._states.read(batch.slots)
        logits: Tensor = self._model(**inputs, return_dict=True).logits[:, -1]
        if self._states is not None:  # A state cannot be set back, so a row that has stopped writes to slot 0.
            self._states.write(batch.slots * (batch.room_left > 0), states)
        return logits.to(self._device)

    def verify(self, batch: DecodeBatch, chunks: Sequence[Chunk]) -> Tensor:
        """Add each chunk's tokens to the cache, and return their hidden states, [tokens, width].

        `batch` has a row for each of those tokens, so that the decode kernels can take them.
        """
        layers, sizes = zip(self._kernels, self._pools, strict=True), [len(chunk.token_ids) for chunk in chunks]
        by_window = cache(lambda window: [PrefillAttention([chunk], window, self._device) for chunk in chunks])

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            kernel, pool = next(layers)
            if kernel is gathering_attention:  # That would copy a row's whole cache for each of its tokens.
                parts = (tensor.transpose(0, 2).split(sizes, 2) for tensor in (query, key, value))
                by_chunk = zip(by_window(scoring.window), *parts, strict=True)
                return torch.cat([attention(q, k, v, scoring, pool)[0] for attention, q, k, v in by_chunk])[:, None]
            store_new_tokens(key := key.squeeze(2), value := value.squeeze(2), scoring, pool, batch)
            return kernel(query.squeeze(2), key, value, scoring, pool, batch).unsqueeze(1)

        return self._head.run(self._model, lambda hidden: hidden[:1], **self._decode_inputs(batch, attend))[0][:, -1]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        return logits.to(self._device)

    def _decode_inputs(self, batch: DecodeBatch, attend: Any) -> dict[str, Any]:
        return self._inputs(batch.tokens[:, None], (batch.first_positions + batch.lengths)[:, None], attend)

    def _inputs(self, tokens: Tensor, positions: Tensor, attention: Any) -> dict[str, Any]:
        inputs = {"input_ids": tokens, "use_cache": self._states is not None}
        return inputs | ({"position_ids": positions, "elbowroom_attention": attention} if self._pools else {})


def _decode_kernel(layers: LayerShapes, index: int, cpu_kernels: bool) -> DecodeKernel:
    """Choose a layer's kernel. The CPU's has its own layout of keys, so all layers use it or none does."""
    shape = layers[index]
    if shape.device.type == "cpu" and cpu_kernels:
        from .kernels import cpu_attention

        return cpu_attention.attend if all(map(cpu_attention.suits, layers)) else gathering_attention
    if suits_triton(shape.device, shape.dtype, shape.key_width, shape.value_width):
        from .kernels import triton_decode

        return triton_decode.attend
    return gathering_attention
