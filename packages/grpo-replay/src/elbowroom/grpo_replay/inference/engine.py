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
from .lengths import Lengths
from .runner import ModelRunner
from .sampler import Sampling, draw

logger = logging.getLogger(__name__)


@dataclass
class _Row:
    prompt: Sequence[int]
    room: int  # most tokens that it may have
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
        self._lengths = Lengths(sampling.max_tokens, context_length(policy.model))
        self._rotary_switch = rotary_switch_length(policy.model)  # None once it has been said

    def generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int = 0
    ) -> list[list[Completion]]:
        self._stop.clear()
        with self._policy.whole():
            attempt = partial(self._generate, prompts, count, seed, first)
            return self._oom_retry.run(attempt, len(prompts) * count) if prompts else []

    def _generate(
        self, prompts: Sequence[Sequence[int]], count: int, seed: int, first: int, most: int
    ) -> list[list[Completion]]:
        rooms = [self._lengths.room_after(len(prompt)) for prompt in prompts]
        groups = [
            [_Row(prompt, room, random.Random(f"{seed}/{index}/{n}")) for n in range(count)]
            for index, (prompt, room) in enumerate(zip(prompts, rooms, strict=True), first)
        ]
        longest = max(len(rows[0].prompt) + rows[0].room for rows in groups)
        for start, first_row in product(range(0, len(groups), max(most // count, 1)), range(0, count, most)):
            batch = [rows[first_row : first_row + most] for rows in groups[start : start + max(most // count, 1)]]
            with self._runner.decoding([rows[0].prompt for rows in batch], len(batch[0]), longest) as decoders:
                for indices, decoder in decoders:
                    self._fill([row for index in indices for row in batch[index]], decoder, len(batch[0]))
                    del decoder  # with its cache, before the next is made
        self._note_rotary_switch(max(len(row.prompt) + len(row.token_ids) for rows in groups for row in rows))
        return [[row.completion() for row in rows] for rows in groups]

    def interrupt(self) -> None:
        self._stop.set()  # The decoding loop checks it at each token.

    def close(self) -> None:
        """This engine holds nothing outside the process."""

    def _note_rotary_switch(self, longest: int) -> None:
        if self._rotary_switch is not None and longest > self._rotary_switch:
            logger.warning(
                "This model changes its position embeddings in batches of over %d tokens, so it now samples and "
                "scores with different ones. Ratios are then off wherever completions are used again: with "
                "`num_iterations`, replay, or several steps for a generation. Keep sequences shorter to use those.",
                self._rotary_switch,
            )
            self._rotary_switch = None

    def _fill(self, rows: list[_Row], decoder: Decoder, count: int) -> None:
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
            going = _fewest_moves([not row.stopped and len(row.token_ids) < row.room for row in rows])
            if not going:
                return
            if len(going) < len(rows):
                kept = torch.tensor(going, device=device)
                rows, tokens = [rows[index] for index in going], tokens[kept]
                seen = None if seen is None else seen[kept]
                decoder.keep(kept)
            logits = decoder.step(tokens).to(device)


def _fewest_moves(goes_on: list[bool]) -> list[int]:
    """The indices that go on, with the last ones moved into the gaps and the rest left in their places."""
    count = sum(goes_on)
    movers = (index for index in range(count, len(goes_on)) if goes_on[index])
    return [index if goes_on[index] else next(movers) for index in range(count)]
