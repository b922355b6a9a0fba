"""Continuous batching: which requests run, and which pages of the KV cache they hold. There are no tensors here.

A sequence is cached as two spans. Its prefix is all of the prompt but the last token, and is shared by the requests
that have that prompt. Its suffix is the rest, apart from the newest token, which the next decode step reads.
"""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import InputError
from ..model.vision.placement import PlacedImages
from .capacity import PAGE, Capacity, Window, pages_for, pages_held
from .requests import Request

# A request starts only if all that run could then grow by this many tokens. Otherwise it would soon be preempted.
_HEADROOM = 64


@dataclass(eq=False)
class Span:
    """Consecutive tokens in the KV cache. `pages` has their page table for each window, with 0 behind the window."""

    slot: int
    pages: dict[Window, list[int]]
    length: int = 0


@dataclass(eq=False)
class Prefix:
    """A prompt, with the number of requests that have it and have not been released."""

    token_ids: tuple[int, ...]
    key: Hashable
    span: Span | None = None
    users: int = 0


class Chunk(NamedTuple):
    """Tokens to prefill at the end of `span`. If that is a suffix, `prefix` comes before it.

    `reread` has all the tokens before them, if the model must compute those again to go on.
    """

    token_ids: list[int]
    span: Span
    prefix: Span | None
    reread: Sequence[int] = ()
    images: PlacedImages | None = None

    @property
    def positions(self) -> range:
        start = self.span.length + (self.prefix.length if self.prefix else 0)
        return range(start - len(self.reread), start + len(self.token_ids))


class Row(NamedTuple):
    """A request that is ready for a decode step."""

    request: Request
    prefix: Span
    suffix: Span


class Scheduler:
    """Serves requests in order. When pages run out, the youngest give theirs up and are computed again later.

    Args:
        capacity: The size of the cache.
        prefill_tokens: The most tokens in one prefill.
        has_state: Whether there are recurrent layers. They take one chunk at a time, and cannot be set back.
        can_continue: Whether the model can read several tokens after cached ones.
    """

    def __init__(
        self, capacity: Capacity, prefill_tokens: int, has_state: bool = False, can_continue: bool = True
    ) -> None:
        self._capacity, self._prefill_tokens = capacity, prefill_tokens
        self._has_state, self._can_continue = has_state, can_continue
        # The lowest pages go first, so a CPU never commits the memory of the others.
        self._free_pages = {window: list(range(pages, 0, -1)) for window, pages in capacity.pages.items()}
        self._free_slots = list(range(capacity.slots, 0, -1))
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # The oldest is first.
        self._prompts: dict[Hashable, Prefix] = {}
        self._prefixes: dict[Request, Prefix] = {}
        self._suffixes: dict[Request, Span] = {}

    def submit(self, request: Request) -> None:
        """Queue a request. One that has paused goes first, as it holds pages."""
        if request in self._prefixes:
            self._waiting.appendleft(request)
            return
        if len(request.prompt) > self._capacity.longest_prompt or request.room > self._capacity.longest_completion:
            raise ValueError("The request is longer than those that the KV cache was made for.")
        key = request.prompt, request.images
        self._prefixes[request] = self._prompts.setdefault(key, Prefix(request.prompt[:-1], key))
        self._prefixes[request].users += 1
        self._waiting.append(request)

    def release(self, request: Request) -> None:
        """Free a paused request's pages, and its prompt's if no other request has that."""
        self._free(self._suffixes.pop(request, None))
        prefix = self._prefixes.pop(request)
        prefix.users -= 1
        if not prefix.users:
            self._free(self._prompts.pop(prefix.key).span)

    def next_prefill(self) -> list[Chunk]:
        """Start the waiting requests that fit, and return tokens that running ones lack, with pages for them."""
        self._admit()
        chunks: dict[Span, Chunk] = {}
        allowance, cached = self._prefill_tokens, 0
        for request in list(self._running):
            chunk = self._missing(request, allowance) if request in self._suffixes else None
            if chunk is None or chunk.span in chunks:
                continue
            # A prefill copies the cached keys that it reads, so those are bounded too.
            cached += chunk.span.length + (chunk.prefix.length if chunk.prefix else 0)
            is_full = self._has_state or cached > self._capacity.longest_prompt + self._capacity.longest_completion
            if chunks and is_full:
                break
            # A chunk that waits in this batch holds two windows of pages, so it runs before anything is preempted.
            if self._grow(request, chunk.span, len(chunk.token_ids), is_prefill=True, may_preempt=not chunks):
                chunks[chunk.span], allowance = chunk, allowance - len(chunk.token_ids)
            if chunks and (allowance <= 0 or chunk.span not in chunks):
                break
        return list(chunks.values())

    def next_decode(self, steps: int) -> list[Row]:
        """Return the running requests with pages for `steps` more tokens. Those with one prompt are side by side."""
        rows = []
        for request in list(self._running):
            suffix, prefix = self._suffixes.get(request), self._prefixes[request].span
            if suffix and prefix and self._grow(request, suffix, min(steps, request.room_left)):
                rows.append(Row(request, prefix, suffix))
        return sorted(rows, key=lambda row: row.prefix.slot)

    def reserve(self, rows: Sequence[Row], most: int) -> int:
        """Give rows pages for as many more tokens as the free ones allow, from 1 to `most`, and return that number."""

        def fits(tokens: int) -> bool:
            ends = [(suffix, suffix.length + min(tokens, request.room_left)) for request, _, suffix in rows]
            return all(
                sum(max(pages_for(end) - len(suffix.pages[window]), 0) for suffix, end in ends) <= len(free)
                for window, free in self._free_pages.items()
            )

        tokens = next(tokens for tokens in range(most, 0, -1) if fits(tokens))
        for request, _, suffix in rows:
            self._grow(request, suffix, min(tokens, request.room_left))
        return tokens

    def advance(self, span: Span, tokens: int) -> None:
        """Count tokens as cached, and free the pages that have fallen behind a window."""
        span.length += tokens
        for window, pages in span.pages.items():
            if window is not None:
                start, end = (max(length - window + 1, 0) // PAGE for length in (span.length - tokens, span.length))
                self._free_pages[window] += filter(None, pages[start:end])
                pages[start:end] = [0] * len(pages[start:end])

    def pause(self, request: Request, ran_past_end: bool) -> None:
        """Take a request that is done out of the batch. It keeps its pages until they are needed."""
        self._running.remove(request)
        if ran_past_end and self._has_state:
            self._free(self._suffixes.pop(request))

    def _missing(self, request: Request, most: int) -> Chunk | None:
        """Return the next tokens that a running request must prefill, or None if it is ready to decode."""
        prefix, suffix, images = self._prefixes[request], self._suffixes[request], request.images
        assert prefix.span is not None
        if (start := prefix.span.length) < len(prefix.token_ids):
            end = _chunk_end(start + most, images) if self._can_continue else None
            return Chunk(list(prefix.token_ids[start:end]), prefix.span, None, images=images)
        if (start := suffix.length) < len(request.token_ids):
            token_ids = [request.prompt[-1], *request.token_ids[:-1]]
            if self._can_continue:
                end = _chunk_end(prefix.span.length + start + most, images) - prefix.span.length
                return Chunk(token_ids[start:end], suffix, prefix.span, images=images)
            return Chunk(token_ids[start:], suffix, prefix.span, [*prefix.token_ids, *token_ids[:start]], images)
        return None

    def _admit(self) -> None:
        if not self._waiting or len(self._running) == self._capacity.rows:
            return
        wanted: Counter[Window] = Counter()
        counted: set[Prefix] = set()
        for request in self._running:
            wanted += self._pages_wanted(request, counted)
        while self._waiting and len(self._running) < self._capacity.rows:
            request = self._waiting[0]
            prefix = self._prefixes[request]
            wanted += self._pages_wanted(request, counted)
            slots = (prefix.span is None) + (request not in self._suffixes)
            has_room = all(wanted[window] <= len(free) for window, free in self._free_pages.items())
            if self._running and not (has_room and slots <= len(self._free_slots)):
                return
            self._running.append(self._waiting.popleft())
            while slots > len(self._free_slots):
                self._free_idle_span()
            prefix.span = prefix.span or self._new_span()
            self._suffixes[request] = self._suffixes.get(request) or self._new_span()

    def _pages_wanted(self, request: Request, counted: set[Prefix]) -> Counter[Window]:
        """Return the further pages that a request will soon hold. A prefix counts once, and is added to `counted`."""
        prefix = self._prefixes[request]
        spans = [(self._suffixes.get(request), min(len(request.token_ids) + _HEADROOM, request.room))]
        if prefix not in counted:
            counted.add(prefix)
            spans.append((prefix.span, len(prefix.token_ids)))
        wanted: Counter[Window] = Counter()
        for window in self._free_pages:
            for span, tokens in spans:
                pages = span.pages[window] if span else []
                if not span or span.length < tokens:
                    wanted[window] += max(pages_held(tokens, window) - (len(pages) - pages.count(0)), 0)
        return wanted

    def _grow(
        self, request: Request, span: Span, tokens: int, is_prefill: bool = False, may_preempt: bool = True
    ) -> bool:
        """Give a span pages for more tokens, and return whether it got them. The request itself may be preempted."""
        end = span.length + tokens
        new = {}
        for window, pages in span.pages.items():
            # A prefill has its own keys at hand, so it stores only those that stay in the window.
            first = (end - window + 1) // PAGE if window and is_prefill else 0
            new[window] = range(max(first, len(pages)), pages_for(end))
        while any(len(indices) > len(self._free_pages[window]) for window, indices in new.items()):
            if not may_preempt:
                return False
            if not self._free_idle_span() and self._preempt() is request:
                return False
        for window, indices in new.items():
            span.pages[window] += [0] * (indices.start - len(span.pages[window]))
            span.pages[window] += [self._free_pages[window].pop() for _ in indices]
        return True

    def _free_idle_span(self) -> bool:
        """Free one span that no running request reads, and return whether there was one."""
        in_use = {self._prefixes[request] for request in self._suffixes.keys() | self._running}
        if prefix := next((p for p in self._prompts.values() if p.span and p not in in_use), None):
            self._free(prefix.span)
            prefix.span = None
        elif idle := next((request for request in self._suffixes if request not in self._running), None):
            self._free(self._suffixes.pop(idle))
        else:
            return False
        return True

    def _preempt(self) -> Request:
        """Put the youngest running request back at the front of the queue, without its pages."""
        if len(self._running) == 1:
            raise InputError(
                f"A completion has grown to {len(self._running[0].token_ids)} tokens, and its KV cache fills the free "
                "memory. Lower `max_completion_length`, or set a `memory_budget`."
            )
        self._waiting.appendleft(request := self._running.pop())
        self._free(self._suffixes.pop(request))
        return request

    def _new_span(self) -> Span:
        return Span(self._free_slots.pop(), {window: [] for window in self._free_pages})

    def _free(self, span: Span | None) -> None:
        if span is not None:
            self._free_slots.append(span.slot)
            for window, pages in span.pages.items():
                self._free_pages[window] += filter(None, reversed(pages))


def _chunk_end(place: int, images: PlacedImages | None) -> int:
    """Return the first place from this one at which a chunk may end. Tokens that see each other are read together."""
    return next((run.stop for run in images.two_way if run.start < place < run.stop), place) if images else place
