"""From a step's groups to its loss and gradients: packing, log-probabilities, loss."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .batching import micro_batches
from .config import GRPOConfig
from .losses import policy_loss
from .model.packing import padded
from .model.policy import Policy, Scores
from .optimizer import Stepper
from .types import Completion, Group, Metrics, completions_of

logger = logging.getLogger(__name__)

# A CPU's matrix products reach full speed at a few hundred rows, so a longer pass only holds more memory.
_ENOUGH_CPU_TOKENS = 512


class Learner:
    def __init__(self, policy: Policy, stepper: Stepper, config: GRPOConfig) -> None:
        self._policy, self._stepper, self._config = policy, stepper, config
        self._may_start_checkpointing = config.activation_checkpointing is None
        if config.activation_checkpointing:
            policy.enable_checkpointing()

    def accumulate(self, groups: Sequence[Group], policy_version: int) -> Metrics:
        """Leave the step's gradient in the weights."""
        size = self._config.per_device_train_batch_size
        try:
            return self._run(groups, policy_version, size, self._stepper.backward)
        except torch.OutOfMemoryError:
            if not self._may_start_checkpointing:
                raise
        # Outside the handler, whose traceback holds the failed pass's activations.
        logger.warning("A step ran out of memory. It is done again with activation checkpointing, which stays on.")
        self._may_start_checkpointing = False
        self._stepper.clear_gradients()
        self._policy.enable_checkpointing()
        return self.accumulate(groups, policy_version)

    def measure(self, groups: Sequence[Group], policy_version: int) -> Metrics:
        """The same figures, with no gradient."""
        return self._run(groups, policy_version, self._config.per_device_eval_batch_size, None)

    def _run(
        self, groups: Sequence[Group], version: int, size: int, backward: Callable[[Tensor], None] | None
    ) -> Metrics:
        config = self._config
        completions = completions_of(groups)
        unmasked = [c for c in completions if not self._is_masked(c)]
        tally = _Tally(len(completions), sum(len(c.token_ids) for c in unmasked))
        tally.add_skipped([c for c in unmasked if not self._needs_pass(c)])

        needed = [g.with_completions([c for c in g.completions if self._needs_pass(c)]) for g in groups]
        enough = _ENOUGH_CPU_TOKENS if self._policy.device.type == "cpu" else math.inf
        for batch in micro_batches(needed, size, enough):
            with self._policy.scoring(batch, training=backward is not None) as scores:
                loss = self._loss(batch, scores, version, tally)
                if backward is not None:
                    backward(loss)
            # The spent graph's small nodes lie all over the heap. Kept, they split the space that the next
            # pass would reuse: 220 MB more for SmolLM2-135M.
            del scores, loss
        return tally.metrics(config)

    def _is_masked(self, completion: Completion) -> bool:
        return self._config.mask_truncated_completions and completion.truncated

    def _needs_pass(self, completion: Completion) -> bool:
        has_gradient = completion.advantage or self._config.beta or self._config.entropy_coef
        return bool(has_gradient) and not self._is_masked(completion)

    def _loss(self, groups: Sequence[Group], scores: Scores, version: int, tally: "_Tally") -> Tensor:
        config, device = self._config, self._policy.device
        completions = completions_of(groups)
        ref_logps = None
        if config.beta:
            ref_logps = padded([c.ref_logps or () for c in completions], torch.float32, device)
        result = policy_loss(
            scores.logps,
            _old_logps(groups, scores.logps.detach(), version),
            torch.tensor([c.advantage for c in completions], device=device),
            scores.mask,
            config,
            ref_logps=ref_logps,
            step_completions=tally.completions,
            step_tokens=tally.tokens,
            replayed=torch.tensor([g.replayed for g in groups for _ in g.completions], device=device),
        )
        loss, entropy = result.loss, scores.entropy.sum() / tally.tokens
        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy
        if scores.router_loss is not None:
            share = scores.router_loss.to(device) * len(completions) / tally.completions
            loss = loss + self._policy.router_loss_weight * share
            tally.add(aux_loss=share)
        tally.add(loss=loss, policy_loss=result.loss, entropy=entropy, kl=result.kl.sum() / tally.tokens)
        tally.add_clipping(result.clipped_low, result.clipped_high, scores.mask)
        return loss


def _old_logps(groups: Sequence[Group], present: Tensor, version: int) -> Tensor:
    """The log-probabilities of the policy that sampled. If that is this one, the ratio is exactly 1."""
    if all(group.policy_version == version for group in groups):
        return present
    is_fresh = torch.tensor(
        [[g.policy_version == version] for g in groups for _ in g.completions], device=present.device
    )
    recorded = padded([c.sampling_logps for c in completions_of(groups)], torch.float32, present.device)
    return torch.where(is_fresh, present, recorded)


class _Tally:
    """A step's figures. They stay on the device until the step is over, so that no pass waits for it."""

    def __init__(self, completions: int, tokens: int) -> None:
        self.completions, self.tokens = completions, max(tokens, 1)
        self._shares: dict[str, list[Tensor]] = defaultdict(list)
        self._clipped: list[Tensor] = []  # [completions, 2] for each pass: the shares clipped low and high
        self._skipped: Sequence[Completion] = ()

    def add(self, **shares: Tensor) -> None:
        for name, share in shares.items():
            self._shares[name].append(share.detach())

    def add_skipped(self, completions: Sequence[Completion]) -> None:
        self._skipped = completions

    def add_clipping(self, low: Tensor, high: Tensor, mask: Tensor) -> None:
        self.add(low=low.sum() / self.tokens, high=high.sum() / self.tokens)
        self._clipped.append(torch.stack([low.sum(1), high.sum(1)], 1) / mask.sum(1, keepdim=True))

    def metrics(self, config: GRPOConfig) -> Metrics:
        sums = defaultdict(float, {name: float(torch.stack(s).sum()) for name, s in self._shares.items()})
        # A completion that needed no pass brings the entropy that its rollout measured.
        skipped_entropy = sum(c.sampling_entropy for c in self._skipped) / self.tokens
        metrics = {"loss": sums["loss"], "entropy": sums["entropy"] + skipped_entropy}
        if config.beta:
            metrics["kl"] = sums["kl"]
        if config.entropy_coef:
            metrics |= {"policy_loss": sums["policy_loss"], "entropy_coef": config.entropy_coef}
        if "aux_loss" in sums:
            metrics["aux_loss"] = sums["aux_loss"]
        if config.loss_type == "cispo":
            metrics["cispo_clip_ratio"] = sums["high"]
        elif config.loss_type != "sapo":
            rows = [row for clipped in self._clipped for row in clipped.tolist()]
            rows += [[0.0, 0.0]] * len(self._skipped)
            metrics |= {
                "clip_ratio/low_mean": sums["low"],
                "clip_ratio/low_min": min((low for low, _ in rows), default=0.0),
                "clip_ratio/high_mean": sums["high"],
                "clip_ratio/high_max": max((high for _, high in rows), default=0.0),
                "clip_ratio/region_mean": sums["low"] + sums["high"],
            }
        return metrics
