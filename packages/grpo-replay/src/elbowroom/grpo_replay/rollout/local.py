"""Rollouts from the policy itself, in this process."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..model.architecture import context_length, rotary_switch_length
from ..model.decoders import Decoder
from ..model.policy import Policy
from ..types import Completion, InputError
from .sampling import Sampling, draw

logger = logging.getLogger(__name__)


@dataclass
class _Row:
    prompt: Sequence[int]
    room: int  # most tokens that it may have
    chance: random.Random
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    entropy: float = 0.0
    stopped: bool = False

    def completion(self) -> Completion:
        return Completion(tuple(self.token_ids), tuple(self.logps), self.entropy, truncated=not self.stopped)


class LocalRollout:
    def __init__(self, policy: Policy, sampling: Sampling) -> None:
        self._policy = policy
        self.sampling = sampling
        self._context = context_length(policy.model)
        self._said_context_is_short = False
        self._rotary_switch = rotary_switch_length(policy.model)  # None once it has been said
        if sampling.max_tokens is None and self._context is None:
            raise InputError("This model has no context limit, so `max_completion_length` must be set.")

    def generate(self, prompts: Sequence[Sequence[int]], count: int, seed: int) -> list[list[Completion]]:
        groups = [
            [_Row(prompt, self._room_after(prompt), random.Random(f"{seed}/{index}/{n}")) for n in range(count)]
            for index, prompt in enumerate(prompts)
        ]
        longest = max(len(rows[0].prompt) + rows[0].room for rows in groups)
        with self._policy.decoding(prompts, count, longest) as decoders:
            for indices, decoder in decoders:
                self._fill([row for index in indices for row in groups[index]], decoder, count)
        self._note_rotary_switch(max(len(row.prompt) + len(row.token_ids) for rows in groups for row in rows))
        return [[row.completion() for row in rows] for rows in groups]

    def _note_rotary_switch(self, longest: int) -> None:
        if self._rotary_switch is not None and longest > self._rotary_switch:
            logger.warning(
                "This model changes its position embeddings in batches of over %d tokens, so it now samples and "
                "scores with different ones. Ratios are then off wherever completions are used again: with "
                "`num_iterations`, replay, or several steps for a generation. Keep sequences shorter to use those.",
                self._rotary_switch,
            )
            self._rotary_switch = None

    def _room_after(self, prompt: Sequence[int]) -> int:
        wanted = self.sampling.max_tokens
        if self._context is None:
            assert wanted is not None
            return wanted
        room = self._context - len(prompt)
        if room < 1:
            raise InputError(f"A prompt of {len(prompt)} tokens fills the model's context of {self._context}.")
        if wanted is not None and room < wanted and not self._said_context_is_short:
            self._said_context_is_short = True
            logger.warning("Completions end where the model's context of %d tokens does.", self._context)
        return min(room, wanted or room)

    def _fill(self, rows: list[_Row], decoder: Decoder, count: int) -> None:
        device = self._policy.device
        logits = decoder.start().to(device).repeat_interleave(count, 0)
        seen = None
        if self.sampling.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool)
            for index, row in enumerate(rows):
                seen[index, list(row.prompt)] = True

        while True:
            uniforms = torch.tensor([row.chance.random() for row in rows], dtype=torch.float64, device=device)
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
