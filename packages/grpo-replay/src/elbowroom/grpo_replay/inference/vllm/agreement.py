"""Checking that vLLM samples from the policy. Names cannot tell, so log-probabilities are compared."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import peft
import torch
from torch import Tensor

from ...distributed.ranks import Ranks
from ...distributed.sharding import shard_like
from ...errors import InputError, ServerError
from ...model.architecture import adapter_names
from ...model.forward.probes import probe_tokens
from ...model.micro_batches import TokenLimit
from ...model.policy import Policy
from ...model.reference import adapter_off
from ...model.rescoring import as_if_sampled
from ...model.weights import trainable
from ...types import Completion, Group, Prompt
from ..sampler import Sampling
from .adapter import expert_factors
from .backend import Backend, sampling_parameters

_PROBE_PROMPT, _PROBE_TOKENS, _PROBE_COUNT = 6, 8, 4
_CLEAR_EFFECT = 0.5  # A probe's noise is raised until it moves a token's log-probability by about this much.
_NOISE_SCALES = tuple(0.002 * 3**power for power in range(8))
_ROUNDING = 2e-3  # A mean gap below this says nothing.
_TRIES = 3  # A few tokens may be far off by chance, so a check during the run fails only if all of these do.
_ADAPTER_ADVICE = (
    "vLLM silently ignores modules whose names it does not know. Serve that same checkpoint with a recent vLLM, or "
    "adapt other modules. LoRA on stacked experts needs `--enable-mixed-moe-lora-format`, or a server that takes whole "
    "weights."
)
_WEIGHTS_ADVICE = (
    "vLLM cannot reload all of this model's weights. Send plain LoRA as an adapter, try another version of vLLM, or "
    "set `use_vllm=False`."
)


class Agreement:
    """Samples a few tokens with vLLM, and scores them with the policy."""

    def __init__(
        self,
        policy: Policy,
        backend: Backend,
        sampling: Sampling,
        tolerance: float,
        micro_batch_limits: tuple[int, TokenLimit],
    ) -> None:
        self._policy, self._backend, self._sampling, self._tolerance = policy, backend, sampling, tolerance
        self._limits, self._ranks = micro_batch_limits, policy.hardware.ranks
        self._models = f"It serves {backend.model_name}, and this run trains {policy.model.name_or_path or 'its own'}"
        self._usual_gap = _ROUNDING
        self._temperature: float | None = None  # That of vLLM's log-probabilities, if it is not the run's.

    def check_at_start(self) -> None:
        """Check the model and the kind of log-probabilities, and then that vLLM takes up a change to the weights.

        All ranks call it together.
        """
        probe = self._probe_at_start()
        ours, raw = self._gap(probe), self._gap(probe, temperature=1.0)
        if self._sampling.is_plain and raw <= self._tolerance and raw < ours / 2:
            raise InputError(
                "The server's log-probabilities are from before the temperature. Start it with "
                "`--logprobs-mode processed_logprobs`."
            )
        if not min(ours, raw) <= self._tolerance:
            raise InputError(
                f"vLLM's log-probabilities differ from ours by {ours:.3g} a token. {self._models}. Check its "
                "`--model`, `--dtype`, `--quantization` and `--logprobs-mode`, or raise `vllm_logprob_tolerance`."
            )
        self._temperature = 1.0 if raw < ours / 2 else None  # With top-p and the like, the server's mode is free.
        self._usual_gap = max(min(ours, raw), _ROUNDING)
        unchanged = Group(probe.prompt, tuple(self._scored(probe, self._temperature)), 0)
        for part, weights in _probed_weights(self._policy.model).items():
            self._check_follows(part, weights, unchanged)

    def check_during_run(self, prompt: Sequence[int], room: int, ranks: Ranks) -> None:
        """Raise `ServerError` if vLLM has left the policy. All of `ranks` call it, while the backend is serving."""
        self._ranks = ranks
        for attempt in range(_TRIES):
            probe = self._probe(prompt, min(room, _PROBE_TOKENS), f"{self._policy.version}/{attempt}")
            gap = self._gap(probe, self._temperature)
            if gap > 2 * self._usual_gap and self._is_nearer_the_base(probe, gap):
                fault = "It has stopped using the adapter, and samples from the base model."
            elif not gap <= self._tolerance:
                fault = (
                    f"Its log-probabilities differ by {gap:.3g} a token. If a quantized model or rounding explains "
                    f"that, resume with a `vllm_logprob_tolerance` above the present {self._tolerance:g}."
                )
            else:
                return
        raise ServerError(f"After step {self._policy.version}, vLLM no longer samples from the policy. {fault}")

    def _check_follows(self, part: str, weights: Sequence[Tensor], unchanged: Group) -> None:
        """Add noise to some weights for a moment. A new adapter is zero, so vLLM could ignore it and still agree."""
        with _restored(weights), _matrices_negated(self._policy.model):
            for scale in _NOISE_SCALES:
                _add_noise(weights, scale)
                if self._gap(unchanged, self._temperature) >= max(_CLEAR_EFFECT, 6 * self._usual_gap):
                    break
            self._backend.close()  # The policy's version is the same, so this is what makes it send the weights.
            probe = self._probe_at_start()
            changed = Group(probe.prompt, tuple(self._scored(probe, self._temperature)), 0)
            gap = self._gap(probe, self._temperature)
        self._backend.close()
        with self._backend.serving():  # A server keeps whole weights, so it must not be left with the changed ones.
            pass
        effect = self._gap(changed, self._temperature)
        if not gap <= max(effect / 3, 2 * self._usual_gap):
            advice = _ADAPTER_ADVICE if self._backend.takes_adapter else _WEIGHTS_ADVICE
            raise InputError(
                f"vLLM does not take up {part}. A test change moved our log-probabilities by {effect:.2g} a token, and "
                f"vLLM's then differed from ours by {gap:.2g}. {self._models}. {advice}"
            )

    def _is_nearer_the_base(self, probe: Group, gap: float) -> bool:
        if not (self._backend.takes_adapter and isinstance(self._policy.model, peft.PeftModel)):
            return False
        with adapter_off(self._policy.model):
            return self._gap(probe, self._temperature) < gap / 2

    def _probe_at_start(self) -> Group:
        try:
            with self._backend.serving():
                return self._probe(probe_tokens(self._policy.head, _PROBE_PROMPT), _PROBE_TOKENS, "probe")
        except ServerError as error:
            raise ServerError(f"{error} {self._models}.", error.status) from None

    def _probe(self, prompt: Sequence[int], tokens: int, seed: str) -> Group:
        """Sample completions of exactly `tokens` tokens, so that every rank scores them in as many micro-batches."""
        plain = Sampling(frozenset(), tokens, temperature=self._sampling.temperature)

        def sample() -> tuple[Completion, ...]:
            future = self._backend.submit(prompt, sampling_parameters(plain, _PROBE_COUNT, tokens, seed))
            while not future.done():
                self._backend.wait([future])
            return tuple(future.result())

        return Group(Prompt({}, tuple(prompt)), self._ranks.gather_results(sample)[self._ranks.index], 0)

    def _scored(self, probe: Group, temperature: float | None) -> list[Completion]:
        return as_if_sampled([probe], self._policy, *self._limits, temperature)

    def _gap(self, probe: Group, temperature: float | None = None) -> float:
        """Return the mean distance from a probe's log-probabilities to the policy's. It is the ranks' largest."""
        pairs = zip(probe.completions, self._scored(probe, temperature), strict=True)
        logps = (zip(theirs.sampling_logps, ours.sampling_logps, strict=True) for theirs, ours in pairs)
        return max(self._ranks.gather(statistics.fmean(abs(a - b) for sequence in logps for a, b in sequence)))


def _probed_weights(model: Any) -> dict[str, list[Tensor]]:
    """Return the sets of weights to change, by a name for each. They are small, as a copy of each is held."""
    weights, experts = trainable(model), expert_factors(model)
    if adapter_names(model):
        probed = {name: weight for name, weight in weights.items() if "lora_A" not in name.split(".")}
        parts = {
            "the adapter": [weight for name, weight in probed.items() if name not in experts],
            "the adapter on the experts": [weight for name, weight in probed.items() if name in experts],
        }
    else:
        parts = {"new weights": [weight for weight in weights.values() if weight.dim() == 1]}
    return {part: list(members) for part, members in parts.items() if members}


@torch.no_grad()
def _add_noise(weights: Sequence[Tensor], scale: float) -> None:
    rng = torch.Generator().manual_seed(0)  # Every rank adds the same, and the run's own random state is untouched.
    for weight in weights:
        noise = scale * torch.randn(weight.shape, generator=rng)
        weight.add_(shard_like(noise.to(weight.device, weight.dtype), weight))


@contextmanager
def _restored(weights: Sequence[Tensor]) -> Iterator[None]:
    copies = [weight.detach().clone() for weight in weights]
    try:
        yield
    finally:
        with torch.no_grad():
            for weight, copy in zip(weights, copies, strict=True):
                weight.copy_(copy)


@contextmanager
def _matrices_negated(model: Any) -> Iterator[None]:
    """Negate the matrices of a model with no adapter, which needs no copy to undo.

    In most models the signs cancel, so the output stays well behaved unless vLLM misses one of them.
    """
    matrices = [] if adapter_names(model) else [weight for weight in trainable(model).values() if weight.dim() > 1]

    @torch.no_grad()
    def negate() -> None:
        for matrix in matrices:
            matrix.neg_()

    negate()
    try:
        yield
    finally:
        negate()
