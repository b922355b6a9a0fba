"""How many pages and slots a rollout's KV cache gets. The planner uses the same sums. There are no tensors here."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

PAGE = 16  # This many tokens are in a page.
BURST = 16  # A GPU takes this many decode steps before the host looks at the results.
# A prefill reads this many tokens at once. With fewer, matrix products are not at full speed.
PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}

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
        slots: The number of prompts and requests that can be in the cache. A recurrent layer has a state for each.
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
    prompts: Sequence[int], rooms: Sequence[int], rows: int, token_bytes: Mapping[Window, int], limit: float
) -> Capacity:
    """Size a cache for `rows` requests at their longest, or as near to that as `limit` bytes allow.

    It is never too small for one sequence, whatever the limit is.

    Args:
        prompts: The length of each different prompt.
        rooms: The most tokens of each request.
        rows: The most requests to decode at once.
        token_bytes: The size of a token's keys and values in all layers that have a window, by window.
        limit: The most bytes for all pages.
    """
    prompts, rooms, rows = sorted(prompts, reverse=True), sorted(rooms, reverse=True), min(rows, len(rooms))

    def needed(count: int, window: Window) -> int:
        held = sum(pages_held(tokens, window) for tokens in (*prompts[:count], *rooms[:count]))
        # In a prefill, the old window is read while the new one is written.
        longest = max(prompts[0], rooms[0])
        return held + min(pages_held(longest, window), pages_for(longest) - pages_held(longest, window))

    bounds = {window: (needed(1, window), needed(rows, window)) for window in token_bytes}

    def with_pages(pages: int) -> Capacity:
        by_window = {window: min(max(pages, least), most) for window, (least, most) in bounds.items()}
        # With full groups running, one more prompt comes in while an older one's last rows finish.
        slots = rows + min(len(prompts), -(-rows * len(prompts) // len(rooms)) + 1)
        return Capacity(rows, by_window, slots, prompts[0], rooms[0])

    choices = range(max((most for _, most in bounds.values()), default=0) + 1)
    return with_pages(bisect_right(choices, limit, key=lambda pages: with_pages(pages).page_bytes(token_bytes)) - 1)
