"""Rollouts for a model that cannot use the paged KV cache. It decodes with its own cache, in static batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..model.forward.blocks import TokenIds
from ..model.forward.head import OutputHead
from ..model.forward.packing import padded
from ..model.policy import Policy
from ..model.vision.placement import PlacedImages, image_inputs
from .requests import Request, StopRule
from .sampler import Sampler


@dataclass(frozen=True)
class CacheUse:
    """Whether a model's own KV cache can be used, and whether its prompts can be padded on the left."""

    cached: bool
    left_padded: bool


class StaticSession:
    """A `Session` whose batches of up to `max_rows` each run to their end. A paused request is read again."""

    def __init__(
        self, policy: Policy, use: CacheUse, max_rows: int, sampler: Sampler, stop_rule: StopRule, counts: Counter[str]
    ) -> None:
        self._counts = counts  # This is as for `PagedSession`.
        self._policy, self._use, self._max_rows = policy, use, max_rows
        self._sampler, self._stop_rule = sampler, stop_rule
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._decoder: ModelCacheDecoder | None = None
        self._seen: Tensor | None = None

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def release(self, request: Request) -> None:
        """A paused request holds nothing."""

    def step(self) -> list[Request]:
        """Sample one token for each running request, and return those that are done."""
        if not (self._running or self._waiting):
            return []
        device = self._policy.device
        if self._decoder is None:
            logits = self._start_batch()
        else:
            logits = self._decoder.step(torch.tensor([r.token_ids[-1] for r in self._running], device=device))
        rows, decoder = self._running, self._decoder
        uniforms = torch.tensor([row.next_uniforms(1)[0] for row in rows], dtype=torch.float64, device=device)
        turn_lengths = torch.tensor([row.turn_length for row in rows], device=device)
        drawn = self._sampler.draw(logits.to(device), uniforms, turn_lengths, self._seen)
        for row, draw in zip(rows, drawn.stacked().tolist(), strict=True):
            self._counts.update(tokens=self._stop_rule.record(row, [draw]), sweeps=1)

        kept = [index for index, row in enumerate(rows) if not row.is_done]
        self._running, self._decoder = [rows[index] for index in kept], decoder if kept else None
        if self._seen is not None:
            self._seen = self._seen.scatter_(1, drawn.tokens[:, None], True)[kept]
        if self._decoder is not None and len(kept) < len(rows):
            self._decoder.keep(torch.tensor(kept, device=device))
        return [row for row in rows if row.is_done]

    def _start_batch(self) -> Tensor:
        """Start the first waiting requests that can go together, and return their logits. Equal ones are read once."""
        sequences = {row: (*row.prompt, *row.token_ids) for row in self._waiting}
        length, images = len(sequences[self._waiting[0]]), self._waiting[0].images
        may_pad = self._use.left_padded and images is None
        rows = [row for row in self._waiting if row.images is images and (may_pad or len(sequences[row]) == length)]
        self._running = rows = rows[: self._max_rows]
        self._waiting = [row for row in self._waiting if row not in rows]
        self._seen = self._sampler.new_seen(len(rows))
        for marks, row in zip(self._seen, rows, strict=True) if self._seen is not None else ():
            self._sampler.mark(marks, sequences[row])
        places = {sequence: place for place, sequence in enumerate(dict.fromkeys(map(sequences.__getitem__, rows)))}
        self._decoder = ModelCacheDecoder(self._policy.model, self._policy.head, list(places), self._use.cached, images)
        logits = self._decoder.start()
        self._decoder.keep(sources := torch.tensor([places[sequences[row]] for row in rows], device=logits.device))
        return logits[sources]


class ModelCacheDecoder:
    """Decodes with the model's own KV cache. A model that has no `Cache` rereads everything for each token.

    With `images`, all the prompts have those, and have one length.
    """

    def __init__(
        self,
        model: Any,
        head: OutputHead,
        prompts: Sequence[TokenIds],
        cached: bool,
        images: PlacedImages | None = None,
    ) -> None:
        self._model, self._head, self._cached, self._images = model, head, cached, images
        self._tokens = padded([prompt[::-1] for prompt in prompts], torch.long, model.device).flip(1)
        self._mask = None  # It is set only if there is padding, as some models take no mask when they decode.
        if len(set(map(len, prompts))) > 1:
            self._mask = padded([[1] * len(prompt) for prompt in prompts], torch.long, model.device).flip(1)
        self._cache: dict[str, Cache] = {}  # Its key is the name that this model gives it.

    def start(self) -> Tensor:
        """Read the prompts, and return the logits for their first tokens, [prompts, vocabulary]."""
        return self._forward(use_cache=self._cached)

    def keep(self, rows: Tensor) -> None:
        """Go on with these of the present rows, in this order. A row may be named several times."""
        rows = rows.to(self._tokens.device)
        self._tokens = self._tokens[rows]
        self._mask = None if self._mask is None else self._mask[rows]
        for cache in self._cache.values():
            cache.reorder_cache(rows)  # type: ignore[arg-type]

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each row, and return the logits for the next, [rows, vocabulary]."""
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
        runs = [[(self._images, range(self._tokens.shape[1])[unread])]] * len(self._tokens)
        with image_inputs(self._model, runs, makes_mask=True) as for_images:
            _, output = self._head.run(self._model, lambda hidden: hidden[:, -1:], **inputs | for_images)
        self._cache = {name: value for name, value in output.items() if use_cache and isinstance(value, Cache)}
        logits: Tensor = output.logits[:, -1]
        return logits
