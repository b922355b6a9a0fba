"""The vLLM engine, which sends token ids to vLLM and gets token ids back."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from ...config.settings import VllmSettings
from ...distributed.ranks import Ranks
from ...model.architecture import context_length
from ...model.micro_batches import TokenLimit
from ...model.policy import Policy
from ...model.rescoring import as_if_sampled
from ...types import Completion, Episode, RolloutEngine, groups_in_order
from ..lengths import CompletionLimit
from ..requests import Request
from ..sampler import Sampling
from ..turns import Turns
from .agreement import Agreement
from .backend import Backend, sampling_parameters


class VllmEngine(RolloutEngine):
    """Samples with vLLM. At the start, and for each new version of the weights, it checks that vLLM has the policy."""

    def __init__(
        self,
        policy: Policy,
        backend: Backend,
        sampling: Sampling,
        settings: VllmSettings,
        micro_batch_limits: tuple[int, TokenLimit],
    ) -> None:
        self._policy, self._backend, self._sampling, self._limits = policy, backend, sampling, micro_batch_limits
        context = min(filter(None, [context_length(policy.model), backend.context]), default=None)
        self._limit, self._checked_version = CompletionLimit(sampling.max_tokens, context), -1
        # Ranks that share a sharded model go through each phase together. Others may be on threads of their own.
        self._ranks = policy.hardware.ranks if policy.hardware.ranks.is_sharded else Ranks()
        tolerance = settings.vllm_logprob_tolerance
        self._agreement = Agreement(policy, backend, sampling, tolerance, micro_batch_limits)
        with closing(self):
            self._agreement.check_at_start()

    def run(self, groups: Sequence[Sequence[Episode]], seed: int, first: int = 0) -> list[list[Completion]]:
        """Run episodes, as `RolloutEngine.run` describes. vLLM's prefix cache holds their earlier turns."""
        turns = Turns(groups, self._limit, seed, first)
        with ExitStack() as stack:
            # If one rank cannot send its weights, the others must not wait for it.
            self._ranks.gather_results(lambda: stack.enter_context(self._backend.serving()))
            prompts = [group[0].prompt.token_ids for group in groups[:1]]
            prompt = next((shared for found in self._ranks.gather(prompts) for shared in found), None)
            if prompt is not None and self._checked_version != self._policy.version:
                self._agreement.check_during_run(prompt, self._limit.room_after(len(prompt)), self._ranks)
                self._checked_version = self._policy.version
            self._ranks.gather_results(lambda: self._finish(turns))
        if self._sampling.is_plain:
            return turns.completions()
        # vLLM's log-probabilities are taken after top-k, top-p and penalties, but a ratio needs those before.
        with self._policy.unsharded():
            return [
                as_if_sampled(groups_in_order([e.prompt for e in group], sampled), self._policy, *self._limits)
                for group, sampled in zip(groups, turns.completions(), strict=True)
            ]

    def interrupt(self) -> None:
        self._backend.interrupt()

    def close(self) -> None:
        self._checked_version = -1
        self._backend.close()

    def _finish(self, turns: Turns) -> None:
        """Request each turn as soon as it is the model's."""
        asked: dict[Future[list[Completion]], list[Request]] = {}

        def ask(requests: list[Request], seed: str) -> None:
            parameters = sampling_parameters(self._sampling, len(requests), requests[0].room_left, seed)
            asked[self._backend.submit([*requests[0].prompt, *requests[0].token_ids], parameters)] = requests

        for group in turns.groups:  # A group's first turns are one request, if they have one prompt.
            for number, prompt in enumerate(dict.fromkeys(request.prompt for request in group)):
                alike = [request for request in group if request.prompt == prompt]
                ask(alike, alike[0].seed if number else alike[0].seed.rpartition("/")[0])
        while turns:
            self._backend.wait([*asked, *turns.replies])
            for future in [future for future in asked if future.done()]:
                requests = asked.pop(future)
                made = future.result() * (len(requests) if self._sampling.greedy else 1)
                for request, turn in zip(requests, made, strict=True):
                    request.record_turn(turn)
                    turns.end_turn(request)
            for request in turns.take_replies():
                if not request.is_done:
                    ask([request], f"{request.seed}/{request.turn_start}")
