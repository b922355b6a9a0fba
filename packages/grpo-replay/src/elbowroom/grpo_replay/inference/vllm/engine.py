"""The vLLM engine, which sends token ids to the server and gets token ids back."""

import math
import random
import statistics
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from ...config.settings import VllmSettings
from ...distributed.ranks import Ranks
from ...errors import InputError, ServerError
from ...model.architecture import context_length
from ...model.forward.probes import probe_tokens
from ...model.micro_batches import TokenLimit
from ...model.policy import Policy
from ...model.rescoring import as_if_sampled
from ...types import Completion, Episode, Prompt, RolloutEngine, groups_in_order
from ..lengths import CompletionLimit
from ..requests import Request
from ..sampler import Sampling
from ..turns import POLL, Turns
from .adapter import ServedAdapter, check_is_servable, served_models
from .client import Client

_PROBE_PROMPT, _PROBE_TOKENS, _PROBE_COUNT = 6, 8, 4


class VllmEngine(RolloutEngine):
    """Samples on a vLLM server. At the start, it checks that the server has the same model."""

    def __init__(
        self, policy: Policy, sampling: Sampling, settings: VllmSettings, micro_batch_size: int, token_limit: TokenLimit
    ) -> None:
        check_is_servable(policy.model)
        self._policy, self._sampling, self._settings = policy, sampling, settings
        self._micro_batch_limits, self._client = (micro_batch_size, token_limit), Client(settings)
        self._adapter = ServedAdapter(policy.model, self._client, settings)
        self._client.wait_until_up()
        served = self._client.retrying(lambda: served_models(self._client))
        bases = [model for model in served if not model.get("parent")]
        self._served = str(bases[0].get("root") or bases[0]["id"]) if bases else ""
        contexts = [context_length(policy.model), *(base.get("max_model_len") for base in bases)]
        self._limit = CompletionLimit(sampling.max_tokens, min(filter(None, contexts), default=None))
        try:
            self._check_agreement()
        finally:
            self.close()

    def run(self, groups: Sequence[Sequence[Episode]], seed: int, first: int = 0) -> list[list[Completion]]:
        """Run episodes, as `RolloutEngine.run` describes. The server's prefix cache holds their earlier turns."""
        self._client.stop.clear()
        turns = Turns(groups, self._limit, seed, first)
        # Ranks that go on to gather a sharded model must first agree that none has failed.
        ranks = self._policy.hardware.ranks if self._policy.hardware.ranks.is_sharded else Ranks()
        ranks.gather_results(lambda: self._finish(turns))
        if self._sampling.is_plain:
            return turns.completions()
        # The server's log-probabilities are taken after top-k, top-p and penalties, but a ratio needs those before.
        with self._policy.unsharded():
            pairs = zip(groups, turns.completions(), strict=True)
            return [self._rescored([episode.prompt for episode in group], sampled) for group, sampled in pairs]

    def _finish(self, turns: Turns) -> None:
        """Sync the adapter, and request each turn as soon as it is the model's. The first failure cancels the rest."""
        name = self._adapter.sync()
        asked: dict[Future[list[Completion]], list[Request]] = {}
        with ThreadPoolExecutor(self._settings.vllm_max_concurrency, "grpo-vllm") as pool:

            def ask(requests: list[Request], seed: str) -> None:
                history, room = [*requests[0].prompt, *requests[0].token_ids], requests[0].room_left
                asked[pool.submit(self._complete, name, history, len(requests), room, seed, self._sampling)] = requests

            try:
                for group in turns.groups:  # A group's first turns are one request, if they have one prompt.
                    for number, prompt in enumerate(dict.fromkeys(request.prompt for request in group)):
                        alike = [request for request in group if request.prompt == prompt]
                        ask(alike, alike[0].seed if number else alike[0].seed.rpartition("/")[0])
                while turns:
                    if self._client.stop.is_set():
                        raise CancelledError
                    pending: list[Future[Any]] = [*asked, *turns.replies]
                    wait(pending, POLL, FIRST_COMPLETED)
                    for future in [future for future in asked if future.done()]:
                        for request, turn in zip(asked.pop(future), future.result(), strict=True):
                            request.record_turn(turn)
                            turns.end_turn(request)
                    for request in turns.take_replies():
                        if not request.is_done:
                            ask([request], f"{request.seed}/{request.turn_start}")
            except BaseException:
                while wait(asked, POLL).not_done:
                    self.interrupt()
                raise

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self) -> None:
        self._adapter.close()

    def _complete(
        self, name: str, prompt: Sequence[int], count: int, room: int, seed: str, sampling: Sampling
    ) -> list[Completion]:
        """Request one prompt's completions from the adapter called `name`, with retries."""
        # Every setting is sent, so that the server's own defaults play no part.
        body = {
            "model": name,
            "prompt": list(prompt),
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
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if sampling.stop_strings:
            body |= {"stop": list(sampling.stop_strings), "skip_special_tokens": False}

        def attempt() -> list[Completion]:
            try:
                reply = self._client.request("/v1/completions", body)
            except ServerError as error:
                if error.status != 404:
                    raise
                self._adapter.load()  # The server has restarted.
                reply = self._client.request("/v1/completions", body)
            return _completions(reply, body, self._policy.head.out_features)

        completions = self._client.retrying(attempt)
        return [replace(completions[0]) for _ in range(count)] if sampling.greedy else completions

    def _rescored(
        self, prompts: Sequence[Prompt], completions: list[Completion], temperature: float | None = None
    ) -> list[Completion]:
        """Return the completions with the local policy's log-probabilities and entropy in place of the server's."""
        return as_if_sampled(
            groups_in_order(prompts, completions), self._policy, *self._micro_batch_limits, temperature
        )

    def _check_agreement(self) -> None:
        """Check that the server's log-probabilities match ours. Names cannot tell, as one model may have several."""
        prompt, temperature = probe_tokens(self._policy.head, _PROBE_PROMPT), self._sampling.temperature
        sampling = Sampling(frozenset(), _PROBE_TOKENS, temperature=temperature)
        models = f"It serves {self._served}, and this run trains {self._policy.model.name_or_path or 'its own model'}"
        try:
            theirs = self._complete(self._adapter.sync(), prompt, _PROBE_COUNT, _PROBE_TOKENS, "probe", sampling)
        except ServerError as error:
            raise ServerError(f"{error} {models}.", error.status) from None

        def gap(at: float) -> float:
            pairs = zip(theirs, self._rescored([Prompt({}, tuple(prompt))] * len(theirs), theirs, at), strict=True)
            logps = (zip(one.sampling_logps, other.sampling_logps, strict=True) for one, other in pairs)
            return statistics.fmean(abs(a - b) for sequence in logps for a, b in sequence)

        ours, raw, tolerance = gap(temperature), gap(1.0), self._settings.vllm_logprob_tolerance
        if self._sampling.is_plain and raw <= tolerance and raw < ours / 2:
            raise InputError(
                "The server's log-probabilities are from before the temperature. Start it with "
                "`--logprobs-mode processed_logprobs`."
            )
        if not min(ours, raw) <= tolerance:
            raise InputError(
                f"The server's log-probabilities differ from ours by {ours:.3g} a token. {models}. Check its "
                "`--model`, `--dtype`, `--quantization` and `--logprobs-mode`, or raise `vllm_logprob_tolerance`."
            )


def _completions(reply: Any, body: dict[str, Any], vocabulary: int) -> list[Completion]:
    """Parse and validate the server's reply to the request `body`."""
    try:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if reply["model"] != body["model"] or len(choices) != body["n"]:
            raise ValueError(f"it has {len(choices)} completions from {reply['model']}")
        completions = []
        for choice in choices:
            ids, logps = tuple(choice["token_ids"]), tuple(choice["logprobs"]["token_logprobs"])
            if not 0 < len(ids) == len(logps) <= body["max_tokens"] or not all(map(math.isfinite, logps)):
                raise ValueError("its tokens and log-probabilities do not match")
            if not 0 <= min(ids) <= max(ids) < vocabulary:
                raise ValueError("it has tokens that the model lacks")
            is_stopped = ids[-1] in body["stop_token_ids"] or ("stop" in body and choice["finish_reason"] == "stop")
            if (truncated := not is_stopped) and choice["finish_reason"] != "length":
                raise ValueError(f"a completion ended with {choice['finish_reason']!r}")
            # Minus the sum of the log-probabilities is an unbiased estimate of the entropy.
            completions.append(Completion(ids, logps, -sum(logps), truncated))
    except (KeyError, TypeError, ValueError) as error:
        raise ServerError(f"The server's reply cannot be used ({error!r}). It must know `return_token_ids`.") from None
    return completions
