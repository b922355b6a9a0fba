"""Which forward passes each team makes. Every rank works out the same answer."""

import math
from collections.abc import Sequence

from ..batching import micro_batches, packed_tokens, slices
from ..types import Completion, Group, Prompt
from .ranks import Ranks

# For a rank that must keep step with the others, and has nothing left. Its result counts for nothing.
FILLER = [Group(Prompt({}, (0,)), (Completion((0,), (0.0,), 0.0, truncated=False),), 0)]


def passes_by_team(
    groups: Sequence[Group], ranks: Ranks, batch_size: int, most_completions: int, enough_tokens: float = math.inf
) -> list[list[list[Group]]]:
    """`batch_size` decides the shares. A rank that keeps no step with others may have its own `most_completions`."""
    parts = [part for group in groups for (part,) in slices([group], batch_size)] if ranks.teams > 1 else groups
    shares: list[list[Group]] = [[] for _ in range(ranks.teams)]
    loads = [0] * ranks.teams
    for part in parts if ranks.teams == 1 else sorted(parts, key=packed_tokens, reverse=True):
        team = loads.index(min(loads))
        shares[team].append(part)
        loads[team] += packed_tokens(part)
    passes = [list(micro_batches(share, most_completions, enough_tokens)) for share in shares]
    most = max(map(len, passes)) if ranks.is_sharded else 0
    return [own + [FILLER] * (most - len(own)) for own in passes]
