"""Which keys each query of a packed row sees, as a list of rectangles. There are no tensors here."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

NO_WINDOW = 2**30
TokenIds = Sequence[int]
TokenGroup = tuple[TokenIds, Sequence[TokenIds]]  # This is a prompt and its completions.


class Block(NamedTuple):
    """Some queries and some keys of one sequence. The i-th query comes `shift + i - j` tokens after the j-th key.

    It sees that key if the distance is at least 0 and less than the layer's window. Two blocks' queries are the same
    or do not overlap, and so are their keys. Every query has one block in which it sees itself.
    """

    queries: range
    keys: range
    shift: int

    @property
    def is_two_way(self) -> bool:
        """Whether its tokens all see each other, as those of an image do in Gemma 3."""
        return self.queries == self.keys and self.shift > 0


def group_blocks(groups: Sequence[TokenGroup], two_way: Iterable[Sequence[range]] = ()) -> Iterator[Block]:
    """Yield the blocks of a row that has each prompt, and then its completions without their last tokens.

    `two_way` has, for each of those in turn, the runs of its tokens that see each other in both directions.
    """
    end, runs = 0, iter(two_way)
    for prompt, completions in groups:
        blocks = list(sequence_blocks(range(end, end := end + len(prompt)), [], next(runs, ())))
        yield from blocks
        parts = list(dict.fromkeys(block.queries for block in blocks))
        for completion in completions:
            yield from sequence_blocks(range(end, end := end + len(completion) - 1), parts, next(runs, ()))


def sequence_blocks(tokens: range, before: Sequence[range], two_way: Sequence[range] = ()) -> Iterator[Block]:
    """Yield the blocks of consecutive tokens that follow the keys in `before`. `two_way` counts from the first token.

    A two-way run is given a shift of its own length, so it must be at most half as long as any window.
    """
    edges, earlier = sorted({0, len(tokens), *(edge for run in two_way for edge in (run.start, run.stop))}), [*before]
    for start, stop in pairwise(edges):
        part = tokens[start:stop]
        for index, keys in enumerate(earlier):
            if keys:
                yield Block(part, keys, sum(map(len, earlier[index:])))
        yield Block(part, part, len(part) if range(start, stop) in two_way else 0)
        earlier.append(part)
