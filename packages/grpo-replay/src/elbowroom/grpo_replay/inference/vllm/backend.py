"""What the vLLM engine needs from a vLLM, wherever that runs."""

import math
import random
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from ...errors import InputError
from ...types import Completion
from ..sampler import Sampling

Parameters = dict[str, Any]


class Backend(Protocol):
    """A vLLM that samples from the policy.

    Attributes:
        model_name: The base model that it was started with.
        takes_adapter: Whether it gets the policy as an adapter, and not as whole weights.
        context: The most tokens that it takes in a sequence, or None if it does not say.
    """

    model_name: str
    takes_adapter: bool
    context: int | None

    def serving(self) -> AbstractContextManager[None]:
        """Give vLLM the policy's present weights. Requests are made inside, and an error cancels the rest."""

    def submit(self, prompt: Sequence[int], parameters: Parameters) -> Future[list[Completion]]:
        """Start sampling after one prompt."""

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Let the requests make progress, for a short time at most. Raise `CancelledError` after `interrupt`."""

    def interrupt(self) -> None:
        """Stop the requests that are under way. Any thread may call it."""

    def close(self) -> None:
        """Remove adapters and files. The next `serving` sends the weights again."""


class Choice(NamedTuple):
    """One completion as vLLM returns it."""

    token_ids: Sequence[int]
    logps: Sequence[float]
    finish_reason: str


def sampling_parameters(sampling: Sampling, count: int, room: int, seed: str) -> Parameters:
    """Return the keywords of vLLM's `SamplingParams`, which a server takes too. All are set, to override its own."""
    parameters: Parameters = {
        "n": 1 if sampling.greedy else count,
        "seed": random.Random(seed).getrandbits(62),
        "max_tokens": room,
        "min_tokens": min(sampling.min_tokens, room),
        "temperature": 0.0 if sampling.greedy else sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": dict.fromkeys(sampling.suppressed_ids, -100) or None,
        "stop_token_ids": sorted(sampling.stop_ids),
        "ignore_eos": True,
        "logprobs": 0,
    }
    if sampling.stop_strings:
        parameters |= {"stop": list(sampling.stop_strings), "skip_special_tokens": False}
    return parameters


def checked_completions(choices: Sequence[Choice], parameters: Parameters, vocabulary: int) -> list[Completion]:
    """Turn vLLM's choices into completions. Raise `ValueError` if they do not answer a request with `parameters`."""
    if len(choices) != parameters["n"]:
        raise ValueError(f"it has {len(choices)} completions")
    completions = []
    for ids, logps, reason in choices:
        if not 0 < len(ids) == len(logps) <= parameters["max_tokens"] or not all(map(math.isfinite, logps)):
            raise ValueError("its tokens and log-probabilities do not match")
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise ValueError("it has tokens that the model lacks")
        is_stopped = ids[-1] in parameters["stop_token_ids"] or ("stop" in parameters and reason == "stop")
        if not is_stopped and reason != "length":
            raise ValueError(f"a completion ended with {reason!r}")
        # Minus the sum of the log-probabilities is an unbiased estimate of the entropy.
        completions.append(Completion(tuple(ids), tuple(logps), -sum(logps), not is_stopped))
    return completions


def no_way_to_send(not_as_adapter: str, not_whole: str) -> InputError:
    return InputError(
        f"vLLM cannot be given this run's weights. They cannot go as an adapter, as {not_as_adapter}. They cannot go "
        f"whole, as {not_whole}. Change one of those, or set `use_vllm=False` for the trainer's own engine."
    )
