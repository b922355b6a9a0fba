"""Log-probabilities of finished completions, with no gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..oom_retry import OomRetry
from ..types import Group, completions_of
from .micro_batches import assign_micro_batches
from .policy import Policy


class Rescorer:
    def __init__(self, batch_size: int, oom_retry: OomRetry) -> None:
        self._batch_size, self._oom_retry = batch_size, oom_retry

    def with_logps(self, field: str, groups: Sequence[Group], policy: Policy) -> list[Group]:
        """The groups, with the policy's log-probabilities in this field of each completion. Ranks share the work."""
        ranks = policy.hardware.ranks

        def score(size: int) -> tuple[list[list[list[Group]]], list[list[float]]]:
            passes, rows = assign_micro_batches(groups, ranks, self._batch_size, size, policy.enough_tokens), []
            for batch in passes[ranks.data_parallel_rank]:
                with policy.scoring(batch, training=False) as scores:
                    rows += scores.logps.tolist()
            return passes, rows

        passes, rows = self._oom_retry.run(score, self._batch_size)
        found: dict[int, Any] = {}
        # Another rank may have cut its share into other passes, but it kept their order.
        for team_passes, team_rows in zip(passes, ranks.gather(rows)[:: ranks.sequence_parallel_size], strict=True):
            completions = [each for batch in team_passes for each in completions_of(batch)]
            pairs = zip(completions, team_rows, strict=True)
            found |= {id(c): {field: tuple(row[: len(c.token_ids)])} for c, row in pairs}
        return [group.with_completions([replace(c, **found[id(c)]) for c in group.completions]) for group in groups]
