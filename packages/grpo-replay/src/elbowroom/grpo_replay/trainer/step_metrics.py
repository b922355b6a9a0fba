"""The metrics of one optimiser step, summed over its micro-batches."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..config.settings import LossSettings
from ..distributed.ranks import Ranks
from ..types import Completion, Metrics

_BY_COMPLETION = ("grpo", "dr_grpo", "sapo", "luspo")
_VESPO_WEIGHT = "vespo/phi_seq_mean"


class StepMetrics:
    """A step's running sums. They stay on the device until `reduce`, so that no micro-batch waits for the GPU.

    `completions` and `tokens` are the whole step's counts. `skipped` have no gradient, and so get no forward pass.

    Attributes:
        entropy_threshold: The least entropy of a token that is trained on, or None if all are.
        bonus_tokens: How many tokens reach that.
        bonus_entropy: Their mean entropy, once `reduce` has run.
    """

    def __init__(self, completions: int, tokens: int, skipped: Sequence[Completion]) -> None:
        self.completions, self.tokens, self._real_tokens = completions, max(tokens, 1), tokens
        self._shares: dict[str, list[Tensor]] = defaultdict(list)
        self._clipped: list[Tensor] = []  # Each is [completions, 2]: the shares clipped low and high.
        self._skipped = skipped
        self.entropy_threshold: float | None = None
        self.bonus_tokens, self.bonus_entropy = self.tokens, 0.0

    def add(self, **shares: Tensor) -> None:
        for name, share in shares.items():
            self._shares[name].append(share.detach())

    def add_clipping(self, low: Tensor, high: Tensor, mask: Tensor) -> None:
        self.add(low=low.sum() / self.tokens, high=high.sum() / self.tokens)
        self._clipped.append(torch.stack([low.sum(1), high.sum(1)], 1) / mask.sum(1, keepdim=True))

    def count_for(self, metric: str, settings: LossSettings) -> int:
        """Return how many tokens or completions a metric is the mean of."""
        is_loss_by_completion = metric in ("loss", "policy_loss") and settings.loss_type in _BY_COMPLETION
        return self.completions if is_loss_by_completion or metric in ("aux_loss", _VESPO_WEIGHT) else self._real_tokens

    def reduce(self, settings: LossSettings, ranks: Ranks) -> Metrics:
        """Sum over the micro-batches and the ranks, and return the metrics under TRL's names."""
        local = {name: float(torch.stack(shares).sum()) for name, shares in self._shares.items()}
        by_rank = ranks.gather((local, [row for clipped in self._clipped for row in clipped.tolist()]))[
            :: ranks.sequence_parallel_size
        ]
        sums: dict[str, float] = defaultdict(float)
        for name, share in (pair for shares, _ in by_rank for pair in shares.items()):
            sums[name] += share
        # A completion that was skipped brings the entropy that its rollout measured.
        skipped_entropy = sum(c.sampling_entropy for c in self._skipped) / self.tokens
        metrics = {"loss": sums["loss"], "entropy": sums["entropy"] + skipped_entropy}
        if settings.beta:
            metrics["kl"] = sums["kl"]
        self.bonus_entropy = sums["bonus"]
        if settings.entropy_coef or settings.use_adaptive_entropy:
            metrics |= {"policy_loss": sums["policy_loss"], "entropy_coef": settings.entropy_coef}
        if sums["corrected"]:
            metrics["sampling/importance_sampling_ratio/mean"] = sums["weight"] / sums["corrected"]
            metrics["sampling/sampling_logp_difference/mean"] = sums["gap"] / sums["corrected"]
            metrics["sampling/masked_token_share"] = sums["masked"] / sums["corrected"]
        if "aux_loss" in sums:
            metrics["aux_loss"] = sums["aux_loss"]
        if settings.loss_type == "cispo":
            metrics["cispo_clip_ratio"] = sums["high"]
        elif settings.loss_type == "vespo":  # A completion that was not scored counts with the neutral weight of 1.
            scored = sum(len(rank_rows) for _, rank_rows in by_rank)
            metrics[_VESPO_WEIGHT] = (sums["vespo"] + self.completions - scored) / self.completions
        elif settings.loss_type != "sapo":
            rows = [row for _, rank_rows in by_rank for row in rank_rows]
            rows += [[0.0, 0.0]] * len(self._skipped)
            if settings.importance_sampling_level == "sequence":  # Then a whole completion is clipped, or is not.
                sums["low"], sums["high"] = (sum(row[side] for row in rows) / self.completions for side in (0, 1))
            metrics |= {
                "clip_ratio/low_mean": sums["low"],
                "clip_ratio/low_min": min((low for low, _ in rows), default=0.0),
                "clip_ratio/high_mean": sums["high"],
                "clip_ratio/high_max": max((high for _, high in rows), default=0.0),
                "clip_ratio/region_mean": sums["low"] + sums["high"],
            }
        return metrics
