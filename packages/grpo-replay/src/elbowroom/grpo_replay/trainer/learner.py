"""From a step's groups to its loss and gradients: packing, log-probabilities, loss."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..algorithms.entropy import EntropyBonus, entropy_threshold
from ..algorithms.losses import importance_weights, policy_loss, vespo_weights
from ..config.settings import LossSettings
from ..memory.runtime import MemoryRuntime
from ..model.forward.packing import padded
from ..model.micro_batches import FILLER, assign_micro_batches
from ..model.policy import Policy, Scores
from ..model.reference import Reference
from ..model.rescoring import Rescorer
from ..types import Completion, Group, Metrics, completions_of, images_of
from .optimizer import OptimizerRunner
from .step_metrics import StepMetrics

logger = logging.getLogger(__name__)


class Learner:
    """Computes the loss of groups in micro-batches. After an OOM, it tries again with less memory.

    Attributes:
        reference: The KL reference, or None if `beta` is 0.
        batches: The batch sizes of the present run.
        oom_retry: Holds the present micro-batch size for training.
        entropy_bonus: The weight of the entropy bonus, with its state if it is adaptive.
    """

    def __init__(
        self,
        policy: Policy,
        reference: Reference | None,
        optimizer: OptimizerRunner,
        rescorer: Rescorer,
        memory: MemoryRuntime,
        settings: LossSettings,
    ) -> None:
        self.policy, self.reference, self.optimizer, self.settings = policy, reference, optimizer, settings
        self._rescorer, self._memory, self.batches = rescorer, memory, memory.settings.batches
        self.ranks, size = policy.hardware.ranks, memory.strategy.micro_batch_size
        self.entropy_bonus = EntropyBonus()
        self.oom_retry = memory.oom_retry("A step", size, is_collective=True)
        is_limited = memory.plan is not None or memory.settings.micro_batch_size is not None
        self._eval_oom_retry = memory.oom_retry("An evaluation", size if is_limited else None, is_collective=True)
        if memory.strategy.activation_checkpointing:
            policy.enable_checkpointing()
        elif memory.settings.activation_checkpointing is None and policy.can_checkpoint:
            self.oom_retry.first_resort = self._start_checkpointing

    def prepare(self, groups: list[Group]) -> list[Group]:
        """Add the reference's log-probabilities to a new generation batch, and the policy's if later steps use it.

        A group whose completions have prompts of their own is split by those.
        """
        groups = [part for group in groups for part in group.by_prompt()]
        self._prepare_images(groups)
        outlasts_a_step = self.batches.steps_per_generation_batch.numerator > 1
        if outlasts_a_step and (corrected := [group for group in groups if group.is_corrected]):
            anchored = iter(self._rescorer.with_logps("anchor_logps", corrected, self.policy))
            groups = [next(anchored) if group.is_corrected else group for group in groups]
        return groups if self.reference is None else self.reference.with_logps(groups)

    def accumulate(self, groups: Sequence[Group], policy_version: int) -> Metrics:
        """Leave one step's gradient in the trainable weights, and return the step's metrics."""
        groups = self._with_entropies(groups)

        def attempt(size: int) -> StepMetrics:
            self.optimizer.clear_gradients()
            return self._run_micro_batches(groups, policy_version, size, training=True)

        run, results = partial(self.oom_retry.run, attempt, self.batches.per_device_train_batch_size), []
        if self.ranks.are_in_lockstep:
            results.append(run())
        else:  # If one rank fails, rank 0 has to hear of it to save the run.
            self.ranks.gather_results(lambda: results.append(run()))
        metrics = results[0].reduce(self.settings, self.ranks)
        if self.settings.use_adaptive_entropy:
            metrics["entropy_coef"] = self.entropy_bonus.follow(results[0].bonus_entropy, self.settings)
        return metrics

    def measure(self, groups: list[Group], batch_size: int) -> tuple[Metrics, Metrics]:
        """Return the metrics of fresh groups with no gradient, and how many tokens or completions each is a mean of."""
        prepared = self._with_entropies(self.prepare(groups))
        attempt = partial(self._run_micro_batches, prepared, groups[0].policy_version, training=False)
        sums = self._eval_oom_retry.run(attempt, batch_size)
        metrics = sums.reduce(self.settings, self.ranks)
        return metrics, {name: sums.count_for(name, self.settings) for name in metrics}

    def _with_entropies(self, groups: Sequence[Group]) -> Sequence[Group]:
        """Add each token's entropy if a quantile is needed. It is the whole step's, so micro-batches do not matter."""
        if self.settings.top_entropy_quantile == 1:
            return groups
        self._prepare_images(groups)
        return self._rescorer.with_entropies(groups, self.policy)

    def _start_checkpointing(self) -> None:
        logger.warning("A step ran out of memory. It is done again with activation checkpointing, which stays on.")
        self.policy.enable_checkpointing()

    def _run_micro_batches(self, groups: Sequence[Group], version: int, size: int, training: bool) -> StepMetrics:
        completions = completions_of(groups)
        unmasked = [c for c in completions if not self._is_masked(c)]
        skipped = [c for c in unmasked if not self._has_gradient(c)]
        sums = StepMetrics(len(completions), sum(c.length for c in unmasked), skipped)
        if self.settings.top_entropy_quantile < 1:
            sums.entropy_threshold, sums.bonus_tokens = entropy_threshold(unmasked, self.settings.top_entropy_quantile)

        needed = [g.with_completions([c for c in g.completions if self._has_gradient(c)]) for g in groups]
        entropy_grad = bool(self.entropy_bonus.weight(self.settings))
        limits = self.batches.per_device_train_batch_size, size, self._rescorer.token_limit
        batches, vision = (
            assign_micro_batches(needed, self.ranks, *limits)[self.ranks.data_parallel_rank],
            self.policy.vision,
        )
        self._prepare_images(needed)
        for index, batch in enumerate(batches):
            self._memory.budget.defragment()
            with (
                self._memory.offloader,
                self.policy.scoring(batch, training=training, entropy_grad=entropy_grad) as scores,
            ):
                loss = scores.logps.sum() * 0 if batch is FILLER else self._loss(batch, scores, version, sums)
                if training and loss.requires_grad:  # If only a vision tower trains, text alone has no gradient.
                    self.optimizer.backward(loss)
            # The spent graph's small nodes lie all over the heap. Kept, they split the space that the next
            # micro-batch would reuse: 220 MB more for SmolLM2-135M.
            del scores, loss
            if training and vision:
                vision.backward(images_of(batches[index + 1] if batches[index + 1 :] else []), self._memory.offloader)
        self._memory.budget.defragment()  # The optimiser's state, and then a rollout, come next.
        return sums

    def _prepare_images(self, groups: Sequence[Group]) -> None:
        """Drop what a failed attempt has left. Under FSDP, encode images from a checkpoint while all ranks are here."""
        policy = self.policy
        if policy.vision is None:
            return
        policy.vision.clear_gradients()
        lacking = [images for images in images_of(groups) if images.features is None]
        if lacking and self.ranks.is_sharded:
            with policy.unsharded():
                for images in lacking:
                    policy.vision.features(images, policy.version)

    def _is_masked(self, completion: Completion) -> bool:
        return (self.settings.mask_truncated_completions and completion.truncated) or not completion.length

    def _has_gradient(self, completion: Completion) -> bool:
        settings = self.settings
        has_gradient = completion.advantage or settings.beta or settings.entropy_coef or settings.use_adaptive_entropy
        return bool(has_gradient) and not self._is_masked(completion)

    def _loss(self, groups: Sequence[Group], scores: Scores, version: int, sums: StepMetrics) -> Tensor:
        settings, device = self.settings, self.policy.device
        completions = completions_of(groups)
        ref_logps = None
        if settings.beta:
            ref_logps = padded([c.ref_logps or () for c in completions], torch.float32, device)
        sampled = padded([c.sampling_logps for c in completions], torch.float32, device)
        old_logps, weights = _old_logps(groups, scores.logps.detach(), sampled, version), None
        drawn_from, advantages = old_logps, torch.tensor([c.advantage for c in completions], device=device)
        if any(group.is_corrected for group in groups):
            is_corrected = _by_completion(groups, lambda group: group.is_corrected, device)[:, None]
            weights = importance_weights(old_logps, sampled, advantages, scores.mask, settings).where(is_corrected, 1.0)
            drawn_from = sampled.where(is_corrected, old_logps)
            counted = scores.mask & is_corrected
            gap = (old_logps - sampled).abs()
            sums.add(corrected=counted.sum(), weight=weights.where(counted, 0).sum(), gap=gap.where(counted, 0).sum())
            sums.add(masked=(counted & (weights == 0)).sum())
        entropy_mask = None
        if sums.entropy_threshold is not None:
            entropies = padded([c.entropies or () for c in completions], torch.float32, device)
            entropy_mask = entropies >= sums.entropy_threshold
        if settings.loss_type == "vespo":
            sums.add(vespo=vespo_weights(scores.logps - old_logps, advantages, scores.mask, weights, settings).sum())
        result = policy_loss(
            scores.logps,
            old_logps,
            advantages,
            scores.mask,
            settings,
            ref_logps=ref_logps,
            step_completions=sums.completions,
            step_tokens=sums.tokens,
            replayed=_by_completion(groups, lambda group: group.replayed, device),
            weights=weights,
            sampling_logps=drawn_from,
            entropy_mask=entropy_mask,
        )
        loss, entropy = result.loss, scores.entropy.sum() / sums.tokens
        bonus = entropy if entropy_mask is None else (scores.entropy * entropy_mask).sum() / sums.bonus_tokens
        if bonus_weight := self.entropy_bonus.weight(settings):
            loss = loss - bonus_weight * bonus
        if scores.router_loss is not None:
            share = scores.router_loss.to(device) * len(completions) / sums.completions
            loss = loss + self.policy.router_loss_weight * share / self.ranks.sequence_parallel_size
            sums.add(aux_loss=share)
        sums.add(loss=loss, policy_loss=result.loss, entropy=entropy, bonus=bonus, kl=result.kl.sum() / sums.tokens)
        sums.add_clipping(result.clipped_low, result.clipped_high, scores.mask)
        return loss


def _old_logps(groups: Sequence[Group], present: Tensor, sampled: Tensor, version: int) -> Tensor:
    """Return the log-probabilities that the PPO ratio is taken against, [completions, tokens].

    They are the sampling policy's, or for an importance-corrected group those of the policy that first trained on
    it. Where that policy is the present one, the ratio is exactly 1.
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
