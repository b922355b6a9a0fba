"""Log-probabilities of finished completions, with no gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..parallel.passes import passes_by_team
from ..types import Group, completions_of
from .policy import Policy


def with_logps(field: str, groups: Sequence[Group], policy: Policy, most_completions: int) -> list[Group]:
    """The groups, with the policy's log-probabilities in this field of each completion. All ranks share the work."""
    ranks = policy.hardware.ranks
    passes, rows = passes_by_team(groups, ranks, most_completions, most_completions), []
    for batch in passes[ranks.team]:
        with policy.scoring(batch, training=False) as scores:
            rows += scores.logps.tolist()
    found: dict[int, Any] = {}
    for team_passes, team_rows in zip(passes, ranks.gather(rows)[:: ranks.team_size], strict=True):
        completions = [each for batch in team_passes for each in completions_of(batch)]
        found |= {id(c): {field: tuple(row[: len(c.token_ids)])} for c, row in zip(completions, team_rows, strict=True)}
    return [group.with_completions([replace(c, **found[id(c)]) for c in group.completions]) for group in groups]
