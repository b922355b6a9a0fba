"""A step's figures."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .config import GRPOConfig
from .parallel.ranks import Ranks
from .types import Completion, Metrics


class Tally:
    """They stay on the device until the step is over, so that no pass waits for it."""

    def __init__(self, completions: int, tokens: int) -> None:
        self.completions, self.tokens, self._real_tokens = completions, max(tokens, 1), tokens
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

    def count_for(self, metric: str, config: GRPOConfig) -> int:
        """How many tokens or completions a metric is the mean of."""
        is_loss_by_completion = metric in ("loss", "policy_loss") and config.loss_type in ("grpo", "dr_grpo", "sapo")
        return self.completions if is_loss_by_completion or metric == "aux_loss" else self._real_tokens

    def metrics(self, config: GRPOConfig, ranks: Ranks) -> Metrics:
        own = {name: float(torch.stack(shares).sum()) for name, shares in self._shares.items()}
        teams = ranks.gather((own, [row for clipped in self._clipped for row in clipped.tolist()]))[:: ranks.team_size]
        sums: dict[str, float] = defaultdict(float)
        for name, share in (pair for shares, _ in teams for pair in shares.items()):
            sums[name] += share
        # A completion that needed no pass brings the entropy that its rollout measured.
        skipped_entropy = sum(c.sampling_entropy for c in self._skipped) / self.tokens
        metrics = {"loss": sums["loss"], "entropy": sums["entropy"] + skipped_entropy}
        if config.beta:
            metrics["kl"] = sums["kl"]
        if config.entropy_coef:
            metrics |= {"policy_loss": sums["policy_loss"], "entropy_coef": config.entropy_coef}
        if sums["corrected"]:
            metrics["sampling/importance_sampling_ratio/mean"] = sums["weight"] / sums["corrected"]
            metrics["sampling/sampling_logp_difference/mean"] = sums["gap"] / sums["corrected"]
        if "aux_loss" in sums:
            metrics["aux_loss"] = sums["aux_loss"]
        if config.loss_type == "cispo":
            metrics["cispo_clip_ratio"] = sums["high"]
        elif config.loss_type != "sapo":
            rows = [row for _, team_rows in teams for row in team_rows]
            rows += [[0.0, 0.0]] * len(self._skipped)
            metrics |= {
                "clip_ratio/low_mean": sums["low"],
                "clip_ratio/low_min": min((low for low, _ in rows), default=0.0),
                "clip_ratio/high_mean": sums["high"],
                "clip_ratio/high_max": max((high for _, high in rows), default=0.0),
                "clip_ratio/region_mean": sums["low"] + sums["high"],
            }
        return metrics
