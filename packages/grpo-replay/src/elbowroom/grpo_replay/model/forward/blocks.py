"""Which keys each query of a packed row sees, as a list of rectangles. There are no tensors here."""

from collections.abc import Iterator, Sequence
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


def group_blocks(groups: Sequence[TokenGroup]) -> Iterator[Block]:
    """Yield the blocks of a row that has each prompt, and then its completions without their last tokens."""
    end = 0
    for prompt, completions in groups:
        in_prompt = range(end, end := end + len(prompt))
        if in_prompt:
            yield Block(in_prompt, in_prompt, 0)
        for completion in completions:
            if in_completion := range(end, end := end + len(completion) - 1):
                yield Block(in_completion, in_prompt, len(prompt))
                yield Block(in_completion, in_completion, 0)
