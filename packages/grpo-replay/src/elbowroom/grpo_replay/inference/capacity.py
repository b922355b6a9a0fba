"""How many pages and slots a rollout's KV cache gets. The planner uses the same sums. There are no tensors here."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PAGE = 16  # This many tokens are in a page.
BURST = 16  # A GPU takes this many decode steps before the host looks at the results.
# A prefill reads this many tokens at once. With fewer, matrix products are not at full speed.
PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}
FEWEST_DRAWN = 32  # When drafts are checked, the sampler takes this many places at once, or one for each row.

Window = int | None  # Layers with the same window have one page table. None stands for full attention.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pages_held(tokens: int, window: Window) -> int:
    """Return the most pages that a run of tokens holds while it is decoded. A window frees those behind it."""
    return pages_for(tokens if window is None else min(tokens, window + BURST + PAGE))


@dataclass(frozen=True)
class Capacity:
    """The size of a KV cache. Page 0 and slot 0 are not counted: they take the writes that nothing will read.

    Attributes:
        rows: The most requests that are decoded at once.
        pages: The number of pages, by window.
        slots: The number of prompts and requests that can be in the cache, as each takes one. A slot has the states of
            any recurrent layers.
        longest_prompt: In tokens.
        longest_completion: In tokens.
    """

    rows: int
    pages: dict[Window, int]
    slots: int
    longest_prompt: int
    longest_completion: int

    def page_bytes(self, token_bytes: Mapping[Window, int]) -> int:
        return sum((pages + 1) * PAGE * token_bytes[window] for window, pages in self.pages.items())


def choose_capacity(
    prompts: Sequence[int],
    rooms: Sequence[int],
    rows: int,
    token_bytes: Mapping[Window, int],
    limit: float,
    has_state: bool = False,
    holds_longest: bool = True,
) -> Capacity:
    """Size a cache for `rows` requests at their longest, or as near to that as `limit` bytes allow.

    Args:
        prompts: The length of each different prompt.
        rooms: The most tokens of each request.
        rows: The most requests to decode at once.
        token_bytes: The size of a token's keys and values in all layers that have a window, by window.
        limit: The most bytes for all pages.
        has_state: Whether there are recurrent layers, which make a slot large.
        holds_longest: Whether it must hold one sequence at its longest, and not only a prompt, at any limit.
    """
    prompts, rooms, rows = sorted(prompts, reverse=True), sorted(rooms, reverse=True), min(rows, len(rooms))

    def needed(lengths: Sequence[int], window: Window) -> int:
        all_pages, window_pages = pages_for(max(lengths)), pages_held(max(lengths), window)
        second_window = min(window_pages, all_pages - window_pages)  # A prefill reads one and writes the next.
        return sum(pages_held(tokens, window) for tokens in lengths) + second_window

    one_sequence, all_rows = (
        [prompts[0], rooms[0] if holds_longest else min(rooms[0], BURST)],
        prompts[:rows] + rooms[:rows],
    )
    bounds = {window: (needed(one_sequence, window), needed(all_rows, window)) for window in token_bytes}
    # Each row could be the last of another prompt. With large slots, there is room only for whole groups and one more.
    whole_groups = -(-rows * len(prompts) // len(rooms))
    slots = rows + min(len(prompts), whole_groups + 1 if has_state else rows)

    def with_pages(pages: int) -> Capacity:
        by_window = {window: min(max(pages, least), most) for window, (least, most) in bounds.items()}
        return Capacity(rows, by_window, slots, prompts[0], rooms[0])

    choices = range(max((most for _, most in bounds.values()), default=0) + 1)
    return with_pages(bisect_right(choices, limit, key=lambda pages: with_pages(pages).page_bytes(token_bytes)) - 1)
