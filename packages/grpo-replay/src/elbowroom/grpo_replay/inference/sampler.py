"""Drawing one token for each row of logits."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config.settings import SamplingSettings
from ..errors import InputError
from ..model.forward.logprobs import entropy_of, scaled_log_softmax

_NUCLEUS_GUESS = 256  # Top-p looks among this many tokens before it sorts the whole vocabulary.


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and where a completion ends."""

    stop_ids: frozenset[int]
    max_tokens: int | None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppressed_ids: tuple[int, ...] = ()
    greedy: bool = False
    suppressed_first_ids: tuple[int, ...] = ()  # These are ruled out as a completion's first token.

    @property
    def is_plain(self) -> bool:
        """Whether tokens are drawn from the temperature-scaled distribution itself."""
        return self == Sampling(self.stop_ids, self.max_tokens, temperature=self.temperature)

    @classmethod
    def from_settings(
        cls, settings: SamplingSettings, stop_ids: Collection[int], vocabulary: int, generation_config: Any = None
    ) -> "Sampling":
        """Build it from the run's options. Of the model's `generation_config`, only the tokens that it bans apply."""
        extras = settings.generation_kwargs or {}

        def ruled_out(name: str) -> list[int]:
            """Return the tokens that a setting bans. Of the lists in `bad_words_ids`, those of one token count."""
            banned = getattr(generation_config, name, None) or ()
            words = [word if isinstance(word, list) else [word] for word in banned]
            return [word[0] for word in words if len(word) == 1 and 0 <= word[0] < vocabulary]

        def token_ids(key: str) -> list[int]:
            value = extras.get(key)
            ids = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
            if not all(isinstance(token, int) and 0 <= token < vocabulary for token in ids):
                raise InputError(f"`{key}` must hold token ids below {vocabulary}, not {value!r}.")
            return ids

        min_tokens = extras.get("min_new_tokens") or 0
        if not isinstance(min_tokens, int):
            raise InputError(f"`min_new_tokens` must be a whole number, not {min_tokens!r}.")
        suppressed = ruled_out("suppress_tokens") + [t for t in ruled_out("bad_words_ids") if t not in stop_ids]
        return cls(
            stop_ids=frozenset(token_ids("eos_token_id") or (t for t in stop_ids if 0 <= t < vocabulary)),
            max_tokens=settings.max_completion_length,
            min_tokens=min_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p,
            min_p=settings.min_p or 0.0,
            repetition_penalty=settings.repetition_penalty,
            suppressed_ids=tuple(token_ids("suppress_tokens") if "suppress_tokens" in extras else suppressed),
            suppressed_first_ids=tuple(ruled_out("begin_suppress_tokens")),
            greedy=not extras.get("do_sample", True),
        )


class Draw(NamedTuple):
    """One token for each row, with its log-probability and the entropy after temperature. All are [rows]."""

    tokens: Tensor
    logps: Tensor
    entropy: Tensor


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling, position: int, seen: Tensor | None) -> Draw:
    """Draw each row's token at the quantile `uniforms[row]` of its distribution, so that other rows play no part.

    Args:
        logits: The next token's logits, [rows, vocabulary].
        uniforms: Random float64 numbers in [0, 1), [rows].
        sampling: The temperature, truncation, penalty and banned tokens.
        position: The number of tokens drawn so far.
        seen: A mask of [rows, vocabulary] for the repetition penalty, or None.
    """
    logps = scaled_log_softmax(logits, sampling.temperature)
    weights = logps.exp()
    entropy = entropy_of(weights, logps)

    banned = [*sampling.suppressed_ids, *(sampling.stop_ids if position < sampling.min_tokens else ())]
    banned += sampling.suppressed_first_ids if position == 0 else ()
    if banned or seen is not None:
        adjusted = logits.to(torch.float32, copy=True)
        if seen is not None:
            penalty = sampling.repetition_penalty
            adjusted = torch.where(seen, adjusted * torch.where(adjusted < 0, penalty, 1 / penalty), adjusted)
        adjusted[:, banned] = -torch.inf
        weights = adjusted.div_(sampling.temperature).softmax(-1)

    if sampling.greedy:
        tokens = weights.argmax(-1, keepdim=True)
    else:
        # In float32, a running sum near 1 could not tell tokens under 1e-7 from impossible ones.
        ends = _truncated(weights, sampling).cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(ends, uniforms[:, None] * ends[:, -1:], right=True)
        tokens = tokens.clamp_(max=ends.shape[1] - 1)  # This matters only where the logits hold a NaN.
    return Draw(tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy)


def _truncated(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k, then top-p, then min-p rule out. A token that ties with the last one kept stays."""
    vocabulary = probs.shape[1]
    if 0 < sampling.top_k < vocabulary:
        probs = probs * (probs >= probs.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        wanted = sampling.top_p * probs.sum(-1, keepdim=True)
        for candidates in (min(_NUCLEUS_GUESS, vocabulary), vocabulary):
            likeliest = probs.topk(candidates).values
            last = (likeliest.cumsum(-1) < wanted).sum(-1, keepdim=True)
            if bool((last < candidates).all()):
                break
        probs = probs * (probs >= likeliest.gather(1, last.clamp(max=candidates - 1)))
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    return probs
