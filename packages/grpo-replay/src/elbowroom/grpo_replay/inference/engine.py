"""Rollouts from the policy itself, in this process."""

import logging
import math
import random
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import torch

from ..model.architecture import context_length, rotary_switch_length
from ..model.policy import Policy
from ..oom_retry import OomRetry
from ..types import Completion
from .decoders import Decoder
from .lengths import CompletionLimit
from .runner import ModelRunner
from .sampler import Sampling, draw

logger = logging.getLogger(__name__)


@dataclass
class _Row:
    """A completion while it is decoded. `room` is the most tokens that it may have."""

    prompt: Sequence[int]
    room: int
    rng: random.Random
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    entropy: float = 0.0
    stopped: bool = False

    def completion(self) -> Completion:
        return Completion(tuple(self.token_ids), tuple(self.logps), self.entropy, truncated=not self.stopped)


class LocalEngine:
    """A `RolloutEngine` that decodes with the policy itself. `oom_retry` limits the rows that are decoded at once."""

    def __init__(self, policy: Policy, sampling: Sampling, oom_retry: OomRetry | None = None) -> None:
        self._policy, self._oom_retry = policy, oom_retry or OomRetry("A rollout")
        self._runner, self._stop = ModelRunner(policy), threading.Event()
        self.sampling = sampling
        self._limit = CompletionLimit(sampling.max_tokens, context_length(policy.model))
        self._rotary_switch = rotary_switch_length(policy.model)  # This becomes None after the warning.

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int = 0
    ) -> list[list[Completion]]:
        """Sample `count` completions for each prompt, as `RolloutEngine.generate` describes."""
        self._stop.clear()
        with self._policy.unsharded():
            attempt = partial(self._generate, prompts, count, seed, first)
            return self._oom_retry.run(attempt, len(prompts) * count) if prompts else []

    def _generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int, max_rows: int
    ) -> list[list[Completion]]:
        """Decode at most `max_rows` rows at once. Each row has its own rng, so batching does not change its draws."""
        rooms = [self._limit.room_after(len(prompt)) for prompt in prompts]
        groups = [
            [_Row(prompt, room, random.Random(f"{seed}/{index}/{n}")) for n in range(count)]
            for index, (prompt, room) in enumerate(zip(prompts, rooms, strict=True), first)
        ]
        longest = max(len(rows[0].prompt) + rows[0].room for rows in groups)
        max_groups = max(max_rows // count, 1)
        for start, first_row in product(range(0, len(groups), max_groups), range(0, count, max_rows)):
            batch = [rows[first_row : first_row + max_rows] for rows in groups[start : start + max_groups]]
            with self._runner.decoding([rows[0].prompt for rows in batch], len(batch[0]), longest) as decoders:
                for indices, decoder in decoders:
                    self._decode([row for index in indices for row in batch[index]], decoder, len(batch[0]))
                    del decoder  # Free its KV cache before the next decoder is made.
        self._warn_of_rotary_switch(max(len(row.prompt) + len(row.token_ids) for rows in groups for row in rows))
        return [[row.completion() for row in rows] for rows in groups]

    def interrupt(self) -> None:
        self._stop.set()  # The decoding loop checks it at each token.

    def close(self) -> None:
        """This engine holds nothing outside the process."""

    def _warn_of_rotary_switch(self, longest: int) -> None:
        """Warn once if sequences have grown long enough to change the model's position embeddings."""
        if self._rotary_switch is not None and longest > self._rotary_switch:
            logger.warning(
                "This model changes its position embeddings in batches of over %d tokens, so it now samples and "
                "scores with different ones. Ratios are then off wherever completions are used again: with "
                "`num_iterations`, replay, or several steps for a generation. Keep sequences shorter to use those.",
                self._rotary_switch,
            )
            self._rotary_switch = None

    def _decode(self, rows: list[_Row], decoder: Decoder, count: int) -> None:
        """Sample tokens into the rows until each stops or runs out of room. There are `count` rows for each prompt."""
        device = self._policy.device
        logits = decoder.start().to(device).repeat_interleave(count, 0)
        seen = None
        if self.sampling.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool)
            for index, row in enumerate(rows):
                seen[index, list(row.prompt)] = True

        while True:
            if self._stop.is_set():
                raise CancelledError
            uniforms = torch.tensor([row.rng.random() for row in rows], dtype=torch.float64, device=device)
            drawn = draw(logits, uniforms, self.sampling, len(rows[0].token_ids), seen)
            # One copy to the host for each token. float64 holds any token id exactly.
            results = torch.stack([column.double() for column in drawn], 1).tolist()
            for row, (token, logp, entropy) in zip(rows, results, strict=True):
                if math.isnan(logp):
                    raise RuntimeError(
                        "The model's logits are not finite. If it overflowed in float16, use bfloat16 or "
                        "float32. If training diverged, lower the learning rate."
                    )
                row.token_ids.append(int(token))
                row.logps.append(logp)
                row.entropy += entropy
                row.stopped = int(token) in self.sampling.stop_ids

            tokens = drawn.tokens
            if seen is not None:
                seen.scatter_(1, tokens[:, None], True)
            unfinished = _fewest_moves([not row.stopped and len(row.token_ids) < row.room for row in rows])
            if not unfinished:
                return
            if len(unfinished) < len(rows):
                kept = torch.tensor(unfinished, device=device)
                rows, tokens = [rows[index] for index in unfinished], tokens[kept]
                seen = None if seen is None else seen[kept]
                decoder.keep(kept)
            logits = decoder.step(tokens).to(device)


def _fewest_moves(is_unfinished: list[bool]) -> list[int]:
    """Return the unfinished rows' indices, with the last ones moved into the gaps and the rest left in place."""
    count = sum(is_unfinished)
    movers = (index for index in range(count, len(is_unfinished)) if is_unfinished[index])
    return [index if is_unfinished[index] else next(movers) for index in range(count)]
