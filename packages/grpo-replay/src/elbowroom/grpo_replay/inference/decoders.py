"""Next-token logits for `count` rows of each prompt. Every decoder computes a prompt once if it can."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache

from ..model.forward.head import OutputHead
from ..model.forward.packing import TokenIds, packed_layout, padded
from .kv_cache import PromptCache


class Decoder(Protocol):
    def start(self) -> Tensor:
        """[prompts, vocabulary]: the logits for the first token."""

    def keep(self, rows: Tensor) -> None:
        """Go on with these of the present rows, in this order."""

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row. Gives [rows, vocabulary]."""


class SharedPromptDecoder:
    """Runs inside `shared_attention`."""

    def __init__(self, model: Any, head: OutputHead, prompts: Sequence[TokenIds], count: int) -> None:
        self._model, self._head, self._prompts = model, head, prompts
        self._device = model.device
        lengths = [len(prompt) for prompt in prompts]
        self.cache = PromptCache(lengths, count, self._device)
        self._positions = torch.tensor(lengths, device=self._device).repeat_interleave(count)[:, None]

    def start(self) -> Tensor:
        inputs = packed_layout([(prompt, []) for prompt in self._prompts], self._device).inputs
        inputs["elbowroom_attention"] = self.cache.filling(inputs["elbowroom_attention"])
        ends = [end - 1 for end in accumulate(map(len, self._prompts))]
        _, output = self._head.run(self._model, lambda hidden: hidden[:, ends], **inputs, use_cache=False)
        logits: Tensor = output.logits[0]
        return logits

    def keep(self, rows: Tensor) -> None:
        self.cache.keep(rows)
        self._positions = self._positions[rows]

    def step(self, tokens: Tensor) -> Tensor:
        output = self._model(
            input_ids=tokens[:, None],
            position_ids=self._positions,
            elbowroom_attention=self.cache.next_token(),
            use_cache=False,
            return_dict=True,
        )
        self._positions = self._positions + 1
        logits: Tensor = output.logits[:, -1]
        return logits


class ModelCacheDecoder:
    """Copies the model's own cache of each prompt to its rows. A model with no `Cache` rereads everything."""

    def __init__(self, model: Any, head: OutputHead, prompts: Sequence[TokenIds], count: int, cached: bool) -> None:
        self._model, self._head, self._count, self._cached = model, head, count, cached
        self._tokens = padded([prompt[::-1] for prompt in prompts], torch.long, model.device).flip(1)
        self._mask = None  # only where there is padding: some models take no mask when they decode
        if len(set(map(len, prompts))) > 1:
            self._mask = padded([[1] * len(prompt) for prompt in prompts], torch.long, model.device).flip(1)
        self._cache: dict[str, Cache] = {}  # under the name that this model gives it

    def start(self) -> Tensor:
        logits = self._forward(use_cache=self._cached)
        self.keep(torch.arange(len(self._tokens), device=self._tokens.device).repeat_interleave(self._count))
        return logits

    def keep(self, rows: Tensor) -> None:
        self._tokens = self._tokens[rows]
        self._mask = None if self._mask is None else self._mask[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]

    def step(self, tokens: Tensor) -> Tensor:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], 1)
        if self._mask is not None:
            self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], 1)
        return self._forward(use_cache=bool(self._cache))

    def _forward(self, use_cache: bool) -> Tensor:
        unread = slice(-1 if self._cache else 0, None)
        inputs = {"input_ids": self._tokens[:, unread], "use_cache": use_cache, **self._cache}
        if self._mask is not None:
            inputs["attention_mask"] = self._mask
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, unread]
        _, output = self._head.run(self._model, lambda hidden: hidden[:, -1:], **inputs)
        self._cache = {name: value for name, value in output.items() if use_cache and isinstance(value, Cache)}
        logits: Tensor = output.logits[:, -1]
        return logits
