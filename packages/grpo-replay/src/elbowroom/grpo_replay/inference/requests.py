"""A request for a completion, and what the engine does with it."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..model.vision.placement import PlacedImages
from ..types import Completion, Images

_CONTEXT_TOKENS = 4  # A token's text may depend on those before it.


@dataclass(eq=False)
class Request:
    """One completion while it is generated.

    Attributes:
        prompt: The tokens that it follows. Requests with equal prompts share their KV cache.
        room: The most tokens that may follow the prompt, whether they are sampled or appended.
        seed: With a token's position, this alone decides its random number.
        token_ids: The tokens after the prompt.
        logps: Their log-probabilities, with 0 for a token that was appended.
        entropy: The sum over the sampled tokens.
        stopped: Whether the last token is a stop token, or completes a stop string.
        turn_start: The place in `token_ids` at which sampling last began.
        appended: The places in `token_ids` of what was appended.
        images: The images in the prompt and in what was appended. Requests share a prompt only with the same object.
        appended_images: Those that came with what was appended.
    """

    prompt: tuple[int, ...]
    room: int
    seed: str
    token_ids: list[int] = field(default_factory=list)
    logps: list[float] = field(default_factory=list)
    entropy: float = 0.0
    stopped: bool = False
    turn_start: int = 0
    appended: set[int] = field(default_factory=set)
    images: PlacedImages | None = None
    appended_images: list[Images] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._rng, self._uniforms = random.Random(self.seed), list[float]()

    @property
    def room_left(self) -> int:
        return self.room - len(self.token_ids)

    @property
    def is_done(self) -> bool:
        return self.stopped or not self.room_left

    @property
    def turn_length(self) -> int:
        return len(self.token_ids) - self.turn_start

    def last_tokens(self, count: int) -> list[int]:
        return [*self.prompt[-count:], *self.token_ids[-count:]][-count:]

    def next_uniforms(self, count: int) -> list[float]:
        """Return the random numbers in [0, 1) of the next `count` positions."""
        start = len(self.token_ids)
        self._uniforms += [self._rng.random() for _ in range(start + count - len(self._uniforms))]
        return self._uniforms[start : start + count]

    def append(self, token_ids: Sequence[int]) -> None:
        """Add tokens that the model did not write, and begin a new turn after them."""
        if len(token_ids) > self.room_left:
            raise ValueError(f"{len(token_ids)} tokens do not fit in the {self.room_left} that are left.")
        self.appended.update(range(len(self.token_ids), len(self.token_ids) + len(token_ids)))
        self.token_ids += token_ids
        self.logps += [0.0] * len(token_ids)
        self.stopped, self.turn_start = False, len(self.token_ids)

    def record_turn(self, turn: Completion) -> None:
        """Add a whole turn that a server has sampled."""
        self.token_ids += turn.token_ids
        self.logps += turn.sampling_logps
        self.entropy += turn.sampling_entropy
        self.stopped = not turn.truncated

    def completion(self) -> Completion:
        mask = tuple(place not in self.appended for place in range(len(self.token_ids))) if self.appended else None
        sampled = tuple(self.token_ids), tuple(self.logps), self.entropy, not self.stopped
        return Completion(*sampled, loss_mask=mask, images=tuple(self.appended_images))


@dataclass(frozen=True)
class StopRule:
    """Where a turn ends. `decode` gives the text of some tokens, and is needed only for `strings`."""

    token_ids: frozenset[int]
    strings: tuple[str, ...] = ()
    min_tokens: int = 0
    decode: Callable[[list[int]], str] | None = None

    def record(self, request: Request, draws: Iterable[Sequence[float]]) -> int:
        """Add each (token, log-probability, entropy) to a request until it is done, and return how many that took."""
        before = len(request.token_ids)
        for token, logp, entropy in draws:
            if logp != logp:
                raise RuntimeError(
                    "The model's logits are not finite. If it overflowed in float16, use bfloat16 or "
                    "float32. If training diverged, lower the learning rate."
                )
            request.token_ids.append(int(token))
            request.logps.append(logp)
            request.entropy += entropy
            request.stopped = int(token) in self.token_ids or self._completes_a_string(request)
            if request.is_done:
                break
        return len(request.token_ids) - before

    def _completes_a_string(self, request: Request) -> bool:
        if not self.strings or request.turn_length <= self.min_tokens:
            return False
        assert self.decode is not None
        # A token has at least one byte.
        tail = request.last_tokens(max(len(string.encode()) for string in self.strings) + _CONTEXT_TOKENS)
        text = self.decode(tail)
        return any(_last_end(text, s) > _last_end(self.decode(tail[:-1]), s) for s in self.strings if s in text)


def _last_end(text: str, string: str) -> int:
    return text.rfind(string) + len(string) if string in text else 0


class Session(Protocol):
    """One rollout. Its requests wait, run, and pause when they are done."""

    def submit(self, request: Request) -> None:
        """Queue a new request, or a paused one after `Request.append`. That keeps its KV cache if there was room."""

    def step(self) -> list[Request]:
        """Do some work on the queued requests, and return those that have paused."""

    def release(self, request: Request) -> None:
        """Free the KV cache of a paused request that will not go on."""
