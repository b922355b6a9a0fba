"""Log-probabilities of finished completions, with no gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..oom_retry import OomRetry
from ..types import Completion, Group, completions_of
from .micro_batches import TokenLimit, assign_micro_batches, micro_batches
from .policy import Policy


class Rescorer:
    """Scores completions in micro-batches that the ranks divide among them, and that shrink on OOM."""

    def __init__(self, batch_size: int, token_limit: TokenLimit, oom_retry: OomRetry) -> None:
        self._batch_size, self.token_limit, self._oom_retry = batch_size, token_limit, oom_retry

    def with_logps(self, field: str, groups: Sequence[Group], policy: Policy) -> list[Group]:
        """Return the groups with the policy's log-probabilities in `field` of each completion. All ranks call it."""
        return self._with(field, "logps", groups, policy)

    def with_entropies(self, groups: Sequence[Group], policy: Policy) -> list[Group]:
        """Return the groups with the policy's `entropies` in each completion. All ranks call it."""
        return self._with("entropies", "entropy", groups, policy)

    def _with(self, field: str, score_name: str, groups: Sequence[Group], policy: Policy) -> list[Group]:
        ranks = policy.hardware.ranks

        def score(size: int) -> tuple[list[list[list[Group]]], list[list[float]]]:
            by_rank, rows = assign_micro_batches(groups, ranks, self._batch_size, size, self.token_limit), []
            for batch in by_rank[ranks.data_parallel_rank]:
                with policy.scoring(batch, training=False) as scores:
                    rows += getattr(scores, score_name).tolist()
            return by_rank, rows

        by_rank, rows = self._oom_retry.run(score, self._batch_size)
        found: dict[int, Any] = {}
        # Another rank may have cut its share into other micro-batches, but it kept their order.
        for batches, rank_rows in zip(by_rank, ranks.gather(rows)[:: ranks.sequence_parallel_size], strict=True):
            pairs = zip((c for batch in batches for c in completions_of(batch)), rank_rows, strict=True)
            found |= {id(c): {field: tuple(row[: len(c.token_ids)])} for c, row in pairs}
        return [group.with_completions([replace(c, **found[id(c)]) for c in group.completions]) for group in groups]


def as_if_sampled(
    groups: Sequence[Group], policy: Policy, size: int, limit: TokenLimit, temperature: float | None = None
) -> list[Completion]:
    """Return the completions with the policy's own log-probabilities and entropy. This rank scores them alone."""
    found = []
    for batch in micro_batches(groups, size, limit):
        with policy.scoring(batch, training=False, alone=True, temperature=temperature) as scores:
            rows = zip(completions_of(batch), scores.logps.tolist(), scores.entropy.sum(1).tolist(), strict=True)
        for completion, logps, entropy in rows:
            logps = tuple(logps[: len(completion.token_ids)])
            found.append(replace(completion, sampling_logps=logps, sampling_entropy=entropy))
    return found
