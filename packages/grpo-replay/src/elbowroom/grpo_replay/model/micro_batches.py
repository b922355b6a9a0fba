"""Cutting groups into micro-batches, and assigning those to ranks. There are no tensors here."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..distributed.ranks import Ranks
from ..types import Completion, Group, Prompt, completions_of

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


@dataclass(frozen=True)
class TokenLimit:
    """How many tokens a micro-batch may have.

    Attributes:
        most: A group is split to stay within this many. One completion always goes.
        enough: No further group joins a micro-batch that it would take past this many.
        longest_shared: With a longer sequence, a micro-batch has a padded row for each completion.
        row_multiple: A recurrent layer pads those rows to a multiple of this.
    """

    most: float = math.inf
    enough: float = math.inf
    longest_shared: float = math.inf
    row_multiple: int = 1

    def count(self, batch: Sequence[Group]) -> int:
        """Return the tokens that the model would compute for a micro-batch."""
        if (longest := max(group.longest_sequence for group in batch)) <= self.longest_shared:
            return _packed(batch)
        return len(completions_of(batch)) * (longest + -longest % self.row_multiple)


def micro_batches(groups: Sequence[Group], most_completions: int, limit: TokenLimit) -> Iterator[list[Group]]:
    """Yield micro-batches of at most `most_completions`, cut by their real tokens. Completions keep their order.

    Each part of a group computes the prompt again. So it is split only if it must be, or at `part_tokens`.
    """
    batch: list[Group] = []
    for part in (part for group in groups for part in _parts(group, most_completions, limit)):
        joined = [*batch, part]
        is_small = len(completions_of(joined)) <= most_completions
        if batch and not (is_small and limit.count(joined) <= limit.most and _packed(joined) <= limit.enough):
            yield batch
            joined = [part]
        batch = joined
    if batch:
        yield batch


def part_tokens(prompt_tokens: int, enough: float) -> float:
    """Return the completion tokens at which a group is cut, as computing its prompt again then costs little.

    On a CPU, 8 completions of 256 tokens are no slower in two parts, and take half the memory for activations.
    """
    return max(2 * enough, 8 * prompt_tokens)


def _packed(batch: Sequence[Group]) -> int:
    return sum(map(packed_tokens, batch))


def _parts(group: Group, most_completions: int, limit: TokenLimit) -> Iterator[Group]:
    """Cut a group into parts that each fit in a micro-batch."""
    rest = group.completions
    while rest:
        size = min(len(rest), most_completions)
        worth_a_part = part_tokens(len(group.prompt.token_ids), limit.enough)
        size = min(size, 1 + bisect_left(list(accumulate(len(c.token_ids) for c in rest[:size])), worth_a_part))
        while size > 1 and limit.count([group.with_completions(rest[:size])]) > limit.most:
            size -= 1
        yield group.with_completions(rest[:size])
        rest = rest[size:]


def assign_micro_batches(
    groups: Sequence[Group], ranks: Ranks, batch_size: int, most_completions: int, limit: TokenLimit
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
    by_rank = [list(micro_batches(share, most_completions, limit)) for share in shares]
    longest = max(map(len, by_rank)) if ranks.is_sharded else 0
    return [batches + [FILLER] * (longest - len(batches)) for batches in by_rank]
