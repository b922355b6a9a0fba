"""Cutting groups into micro-batches, and assigning those to ranks. There are no tensors here."""

import math
from collections.abc import Iterator, Sequence

from ..distributed.ranks import Ranks
from ..types import Completion, Group, Prompt

# A CPU's matrix products reach full speed at a few hundred rows, so a larger micro-batch only holds more memory.
ENOUGH_CPU_TOKENS = 512
# Under FSDP, a rank that has no micro-batch left runs this one beside the others. Its result does not count.
FILLER = [Group(Prompt({}, (0,)), (Completion((0,), (0.0,), 0.0, truncated=False),), 0)]


def split_completions(groups: Sequence[Group], size: int) -> list[list[Group]]:
    """Cut the groups' completions, in order, into lists of `size`. A group that does not fit is split."""
    result: list[list[Group]] = []
    room = 0
    for group in groups:
        rest = group.completions
        while rest:
            if not room:
                result.append([])
                room = size
            taken, rest = rest[:room], rest[room:]
            result[-1].append(group.with_completions(taken))
            room -= len(taken)
    return result


def packed_tokens(group: Group) -> int:
    """Count a group's tokens, with its prompt once."""
    return len(group.prompt.token_ids) + sum(len(c.token_ids) for c in group.completions)


def micro_batches(
    groups: Sequence[Group], most_completions: int, max_tokens: float = math.inf
) -> Iterator[list[Group]]:
    """Yield micro-batches of at most `most_completions`. Groups join one while it stays within `max_tokens`.

    A group is split only if it is too large for any micro-batch, because each part computes the prompt again.
    """
    batch: list[Group] = []
    completions = tokens = 0
    for (part,) in (piece for group in groups for piece in split_completions([group], most_completions)):
        part_tokens = packed_tokens(part)
        if batch and (completions + len(part.completions) > most_completions or tokens + part_tokens > max_tokens):
            yield batch
            batch, completions, tokens = [], 0, 0
        batch.append(part)
        completions += len(part.completions)
        tokens += part_tokens
    if batch:
        yield batch


def assign_micro_batches(
    groups: Sequence[Group], ranks: Ranks, batch_size: int, most_completions: int, max_tokens: float = math.inf
) -> list[list[list[Group]]]:
    """Return the micro-batches of each data-parallel rank. Every rank computes the same assignment.

    Only `batch_size` decides which rank gets which completions. So a rank that does not run in lockstep with the
    others may have its own `most_completions`.
    """
    shares = [list(groups)]
    if ranks.data_parallel_size > 1:
        shares, loads = [[] for _ in range(ranks.data_parallel_size)], [0] * ranks.data_parallel_size
        parts = [part for group in groups for (part,) in split_completions([group], batch_size)]
        for part in sorted(parts, key=packed_tokens, reverse=True):
            lightest = loads.index(min(loads))
            shares[lightest].append(part)
            loads[lightest] += packed_tokens(part)
    by_rank = [list(micro_batches(share, most_completions, max_tokens)) for share in shares]
    longest = max(map(len, by_rank)) if ranks.is_sharded else 0
    return [batches + [FILLER] * (longest - len(batches)) for batches in by_rank]
