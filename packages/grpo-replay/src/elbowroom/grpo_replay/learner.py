"""From a step's groups to its loss and gradients: packing, log-probabilities, loss."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .config import GRPOConfig
from .losses import importance_weights, policy_loss
from .memory.savers import Savers
from .model.packing import padded
from .model.policy import Policy, Scores
from .optimizer import Stepper
from .parallel.passes import FILLER, passes_by_team
from .tally import Tally
from .types import Completion, Group, Metrics, completions_of

logger = logging.getLogger(__name__)


class Learner:
    def __init__(self, policy: Policy, stepper: Stepper, config: GRPOConfig, savers: Savers) -> None:
        self._policy, self._stepper, self._config, self._savers = policy, stepper, config, savers
        self._ranks, size = policy.hardware.ranks, savers.choices.micro_batch_size
        self.pass_size = savers.pass_size("A step", size)
        is_limited = savers.plan is not None or config.micro_batch_size is not None
        self._eval_pass_size = savers.pass_size("An evaluation", size if is_limited else None)
        if savers.choices.activation_checkpointing:
            policy.enable_checkpointing()
        elif config.activation_checkpointing is None and policy.can_checkpoint:
            self.pass_size.first_resort = self._start_checkpointing

    def accumulate(self, groups: Sequence[Group], policy_version: int) -> Metrics:
        """Leave the step's gradient in the weights. If memory runs out, the step is done again in less."""

        def run(size: int) -> Tally:
            self._stepper.clear_gradients()
            return self._run(groups, policy_version, size, self._stepper.backward)

        attempt, tallies = partial(self.pass_size.attempt, run, self._config.per_device_train_batch_size), []
        if self._ranks.is_sharded or self._ranks.team_size > 1:  # They wait for each other inside a pass.
            tallies.append(attempt())
        else:  # If one rank fails, the first has to hear of it to save the run.
            self._ranks.gather_results(lambda: tallies.append(attempt()))
        return tallies[0].metrics(self._config, self._ranks)

    def measure(self, groups: Sequence[Group], policy_version: int) -> tuple[Metrics, Metrics]:
        """The same figures, with no gradient, and the count of tokens or completions that each is a mean over."""
        run, most = partial(self._run, groups, policy_version), self._config.per_device_eval_batch_size
        tally = self._eval_pass_size.attempt(run, most)
        metrics = tally.metrics(self._config, self._ranks)
        return metrics, {name: tally.count_for(name, self._config) for name in metrics}

    def _start_checkpointing(self) -> None:
        logger.warning("A step ran out of memory. It is done again with activation checkpointing, which stays on.")
        self._policy.enable_checkpointing()

    def _run(
        self, groups: Sequence[Group], version: int, size: int, backward: Callable[[Tensor], None] | None = None
    ) -> Tally:
        completions = completions_of(groups)
        unmasked = [c for c in completions if not self._is_masked(c)]
        tally = Tally(len(completions), sum(len(c.token_ids) for c in unmasked))
        tally.add_skipped([c for c in unmasked if not self._needs_pass(c)])

        needed = [g.with_completions([c for c in g.completions if self._needs_pass(c)]) for g in groups]
        limits = self._config.per_device_train_batch_size, size, self._policy.enough_tokens
        for batch in passes_by_team(needed, self._ranks, *limits)[self._ranks.team]:
            self._savers.defragment()
            with (
                self._savers.saving_activations(),
                self._policy.scoring(batch, training=backward is not None) as scores,
            ):
                loss = scores.logps.sum() * 0 if batch is FILLER else self._loss(batch, scores, version, tally)
                if backward is not None:
                    backward(loss)
            # The spent graph's small nodes lie all over the heap. Kept, they split the space that the next
            # pass would reuse: 220 MB more for SmolLM2-135M.
            del scores, loss
        self._savers.defragment()  # The optimiser's state, and then a rollout, come next.
        return tally

    def _is_masked(self, completion: Completion) -> bool:
        return self._config.mask_truncated_completions and completion.truncated

    def _needs_pass(self, completion: Completion) -> bool:
        has_gradient = completion.advantage or self._config.beta or self._config.entropy_coef
        return bool(has_gradient) and not self._is_masked(completion)

    def _loss(self, groups: Sequence[Group], scores: Scores, version: int, tally: Tally) -> Tensor:
        config, device = self._config, self._policy.device
        completions = completions_of(groups)
        ref_logps = None
        if config.beta:
            ref_logps = padded([c.ref_logps or () for c in completions], torch.float32, device)
        sampled = padded([c.sampling_logps for c in completions], torch.float32, device)
        old_logps, weights = _old_logps(groups, scores.logps.detach(), sampled, version), None
        if any(group.is_corrected for group in groups):
            is_corrected = _by_completion(groups, lambda group: group.is_corrected, device)[:, None]
            weights = importance_weights(old_logps, sampled, scores.mask, config).where(is_corrected, 1.0)
            counted = scores.mask & is_corrected
            gap = (old_logps - sampled).abs()
            tally.add(corrected=counted.sum(), weight=weights.where(counted, 0).sum(), gap=gap.where(counted, 0).sum())
        result = policy_loss(
            scores.logps,
            old_logps,
            torch.tensor([c.advantage for c in completions], device=device),
            scores.mask,
            config,
            ref_logps=ref_logps,
            step_completions=tally.completions,
            step_tokens=tally.tokens,
            replayed=_by_completion(groups, lambda group: group.replayed, device),
            weights=weights,
        )
        loss, entropy = result.loss, scores.entropy.sum() / tally.tokens
        if config.entropy_coef:
            loss = loss - config.entropy_coef * entropy
        if scores.router_loss is not None:
            share = scores.router_loss.to(device) * len(completions) / tally.completions
            loss = loss + self._policy.router_loss_weight * share / self._ranks.team_size  # of this rank's tokens
            tally.add(aux_loss=share)
        tally.add(loss=loss, policy_loss=result.loss, entropy=entropy, kl=result.kl.sum() / tally.tokens)
        tally.add_clipping(result.clipped_low, result.clipped_high, scores.mask)
        return loss


def _old_logps(groups: Sequence[Group], present: Tensor, sampled: Tensor, version: int) -> Tensor:
    """What the clipped ratio is taken against: the policy that sampled, or for a corrected group the one that first
    trained on it. If that is this one, the ratio is exactly 1.
    """
    completions, device = completions_of(groups), present.device
    if any(c.anchor_logps for c in completions):
        sampled = padded([c.anchor_logps or c.sampling_logps for c in completions], torch.float32, device)
    is_present = _by_completion(
        groups,
        lambda g: g.completions[0].anchor_logps is None if g.is_corrected else g.policy_version == version,
        device,
    )
    return torch.where(is_present[:, None], present, sampled)


def _by_completion(groups: Sequence[Group], flag: Callable[[Group], bool], device: torch.device) -> Tensor:
    return torch.tensor([flag(group) for group in groups for _ in group.completions], device=device)
