"""Drawing one token for each row of logits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config.settings import SamplingSettings
from ..errors import InputError
from ..model.forward.logprobs import entropy_of, probs_of, scaled_log_softmax
from ..model.uploads import upload
from .drawing import at_quantile, gumbel_max, log_uniforms_of, noise_salts

_ALWAYS = 2**62
_TINY = 1e-20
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
    stop_strings: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether tokens are drawn from the temperature-scaled distribution itself."""
        return self == Sampling(
            self.stop_ids, self.max_tokens, temperature=self.temperature, stop_strings=self.stop_strings
        )

    @classmethod
    def from_settings(
        cls,
        settings: SamplingSettings,
        stop_ids: Collection[int],
        vocabulary: int,
        generation_config: Any = None,
        image_token: int | None = None,
    ) -> "Sampling":
        """Build it from the run's options. Of the model's `generation_config`, only the tokens that it bans apply.

        `image_token` is never sampled.
        """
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
        strings = extras.get("stop_strings") or extras.get("stop") or ()
        strings = tuple(strings) if isinstance(strings, list | tuple) else (strings,)
        if not all(isinstance(string, str) and string for string in strings):
            raise InputError(f"`stop_strings` must be text that is not empty, or a list of that, not {strings!r}.")
        suppressed = ruled_out("suppress_tokens") + [t for t in ruled_out("bad_words_ids") if t not in stop_ids]
        suppressed = token_ids("suppress_tokens") if "suppress_tokens" in extras else suppressed
        suppressed += [image_token] if image_token is not None and image_token < vocabulary else []
        return cls(
            stop_ids=frozenset(token_ids("eos_token_id") or (t for t in stop_ids if 0 <= t < vocabulary)),
            max_tokens=settings.max_completion_length,
            min_tokens=min_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p,
            min_p=settings.min_p or 0.0,
            repetition_penalty=settings.repetition_penalty,
            suppressed_ids=tuple(suppressed),
            suppressed_first_ids=tuple(ruled_out("begin_suppress_tokens")),
            greedy=not extras.get("do_sample", True),
            stop_strings=strings,
        )


class Draw(NamedTuple):
    """One token for each row, with its log-probability and the entropy after temperature. All are [rows]."""

    tokens: Tensor
    logps: Tensor
    entropy: Tensor

    def stacked(self) -> Tensor:
        """Return the three as [rows, 3], in float64, which holds any token id."""
        return torch.stack([column.double() for column in self], 1)


class Sampler:
    """Draws tokens on a device. On a GPU the host never waits for it, so a CUDA graph can hold it.

    It uses Gumbel noise, or with `by_quantile` the inverse CDF.

    Attributes:
        is_stop: Whether each token of the vocabulary is a stop token.
    """

    def __init__(self, sampling: Sampling, vocabulary: int, device: torch.device, by_quantile: bool = False) -> None:
        self._sampling, self._device = sampling, device
        stop_ids = [token for token in sampling.stop_ids if token < vocabulary]
        self.is_stop = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self.is_stop.index_fill_(0, upload(stop_ids, device), True)
        # A banned token is ruled out until a turn has this many tokens.
        bans = dict.fromkeys(sampling.suppressed_first_ids, 1)
        bans |= dict.fromkeys(stop_ids if sampling.min_tokens else (), sampling.min_tokens)
        bans |= dict.fromkeys(sampling.suppressed_ids, _ALWAYS)
        self._banned, self._banned_until = upload(list(bans), device), upload(list(bans.values()), device)
        self._salts = None if by_quantile else upload(noise_salts(vocabulary), device)

    def new_seen(self, rows: int) -> Tensor | None:
        """Return a mask of [rows, vocabulary] for the repetition penalty, or None if there is no penalty."""
        return None if self._sampling.repetition_penalty == 1 else self.is_stop.new_zeros(rows, len(self.is_stop))

    def mark(self, seen: Tensor, token_ids: Sequence[int]) -> None:
        """Set one row of that mask to these tokens."""
        seen.zero_().index_fill_(0, upload(token_ids, self._device), True)

    def draw(self, logits: Tensor, uniforms: Tensor, turn_lengths: Tensor, seen: Tensor | None) -> Draw:
        """Draw each row's token with noise that follows from `uniforms[row]` alone, so other rows play no part.

        Args:
            logits: The next token's logits, [rows, vocabulary].
            uniforms: Random float64 numbers in [0, 1), [rows].
            turn_lengths: The number of tokens that each row has drawn so far, [rows].
            seen: The mask for the repetition penalty, or None.
        """
        sampling = self._sampling
        logps = scaled_log_softmax(logits, sampling.temperature)
        weights = probs_of(logps)
        entropy = _entropy(weights, logps)
        if len(self._banned):
            is_banned = turn_lengths[:, None] < self._banned_until
            weights[:, self._banned] = weights[:, self._banned].masked_fill_(is_banned, 0)
        # If a banned token had nearly all the weight, the others' has underflowed. A GPU cannot look without a wait.
        if seen is not None or (len(self._banned) and not (weights.is_cpu and weights.amax(-1).min() > _TINY)):
            del weights
            adjusted = logits.to(torch.float32, copy=True)
            if seen is not None:
                penalty = sampling.repetition_penalty
                adjusted = torch.where(seen, adjusted * torch.where(adjusted < 0, penalty, 1 / penalty), adjusted)
            if len(self._banned):
                adjusted[:, self._banned] = adjusted[:, self._banned].masked_fill_(is_banned, -torch.inf)
            weights = adjusted.div_(sampling.temperature).softmax(-1)
            del adjusted
        if sampling.greedy:
            tokens = weights.argmax(-1, True)
        elif self._salts is None:
            tokens = at_quantile(_truncated(weights, sampling), uniforms)
        else:
            tokens = gumbel_max(_truncated(weights, sampling), log_uniforms_of(uniforms, self._salts))
        return Draw(tokens[:, 0], logps.gather(1, tokens)[:, 0], entropy)


def _entropy(probs: Tensor, logps: Tensor) -> Tensor:
    """Equal `entropy_of`. On a CPU it tries dot products first, which need no third tensor, but give NaN for -inf."""
    is_plain = probs.is_cpu and not torch.is_autocast_enabled("cpu")
    if is_plain and not (entropy := -torch.stack(list(map(torch.dot, probs, logps)))).isnan().any():
        return entropy
    return entropy_of(probs, logps)


def _truncated(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k, then top-p, then min-p rule out. A token that ties with the last one kept stays."""
    vocabulary = probs.shape[1]
    if 0 < sampling.top_k < vocabulary:
        probs = probs * (probs >= probs.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        wanted = sampling.top_p * probs.sum(-1, keepdim=True)
        most = min(sampling.top_k or vocabulary, vocabulary)
        # To learn whether a guess was enough, the host would have to wait for a GPU.
        for candidates in (min(_NUCLEUS_GUESS, most) if probs.is_cpu else most, most):
            likeliest = probs.topk(candidates).values
            last = (likeliest.cumsum(-1) < wanted).sum(-1, keepdim=True)
            if candidates == most or bool((last < candidates).all()):
                break
        probs = probs * (probs >= likeliest.gather(1, last.clamp(max=candidates - 1)))
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    return probs
