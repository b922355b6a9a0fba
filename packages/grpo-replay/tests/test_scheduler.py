"""The scheduler against a model of the KV cache in which each place holds the tokens that it was computed from."""

import math
import random

import pytest

from elbowroom.grpo_replay.inference.capacity import BURST, PAGE, choose_capacity
from elbowroom.grpo_replay.inference.requests import Request
from elbowroom.grpo_replay.inference.scheduler import Scheduler


class Rollout:
    """Runs a scheduler, and checks at each step that every token in a window is where the page tables say."""

    def __init__(self, requests, rows, windows, limit, prefill_tokens=40, **options):
        prompts, rooms = {request.prompt for request in requests}, [request.room for request in requests]
        self.capacity = choose_capacity(list(map(len, prompts)), rooms, rows, dict.fromkeys(windows, 1), limit)
        self.scheduler = Scheduler(self.capacity, prefill_tokens, **options)
        self.places, self.prefilled, self.decode_steps, self.most_rows = {}, 0, 0, 0
        for request in requests:
            self.scheduler.submit(request)

    def write(self, span, token_ids):
        for window, pages in span.pages.items():
            for at, token in enumerate(token_ids, span.length):
                assert pages[at // PAGE] <= self.capacity.pages[window]
                self.places[window, pages[at // PAGE], at % PAGE] = token

    def check(self, request, prefix, suffix):
        expected = [*request.prompt, *request.token_ids][:-1]
        for window in suffix.pages:
            spans = [(span.pages[window], at) for span in (prefix, suffix) for at in range(span.length)]
            assert len(spans) == len(expected)
            first = max(len(spans) - (window or math.inf) + 1, 0)
            assert all(pages[at // PAGE] for pages, at in spans[first:])
            assert [self.places[window, pages[at // PAGE], at % PAGE] for pages, at in spans[first:]] == expected[
                first:
            ]

    def step(self, rng, steps, is_last):
        if chunks := self.scheduler.next_prefill():
            for chunk in chunks:
                self.write(chunk.span, chunk.token_ids)
            for chunk in chunks:
                self.scheduler.advance(chunk.span, len(chunk.token_ids))
                self.prefilled += len(chunk.token_ids)
            return []
        rows, done = self.scheduler.next_decode(steps), []
        self.decode_steps, self.most_rows = self.decode_steps + 1, max(self.most_rows, len(rows))
        assert len({row.suffix.slot for row in rows} | {row.prefix.slot for row in rows}) > len(rows) or not rows
        for request, prefix, suffix in rows:
            self.check(request, prefix, suffix)
            read = []
            while len(read) < steps and not request.is_done:
                read += request.last_tokens(1)
                request.token_ids.append(rng.randrange(10**9))
                request.stopped = is_last(request)
            self.write(suffix, read)
            self.scheduler.advance(suffix, len(read))
            if request.is_done:
                self.scheduler.pause(request, ran_past_end=rng.random() < 0.3)
                done.append(request)
        return done

    def run(self, lengths):
        """Decode until each request has its length."""
        rng, left = random.Random(0), len(lengths)
        while left:
            for request in self.step(rng, 1, lambda request: len(request.token_ids) == lengths[request]):
                self.scheduler.release(request)
                left -= 1


def groups(rng, lengths, count, room):
    prompts = [tuple(rng.randrange(10**9) for _ in range(length)) for length in lengths]
    return [Request(prompt, room, "") for prompt in prompts for _ in range(count)]


@pytest.mark.parametrize("seed", range(150))
def test_any_requests_finish_in_any_cache_and_read_their_own_tokens(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 16, 17, rng.randint(1, 150)]) for _ in range(rng.randint(1, 4))]
    requests = groups(rng, lengths, rng.randint(1, 4), rng.choice([1, 16, 33, 140]))
    windows = rng.choice([[None], [None, 5], [32], [1, 17, None], []])
    has_state, steps = rng.random() < 0.3, rng.choice([1, BURST])
    options = {"has_state": has_state, "can_continue": not has_state or rng.random() < 0.5}
    limit = rng.choice([0, 400, 900, math.inf])
    rollout = Rollout(requests, rng.randint(1, 9), windows, limit, rng.choice([7, 100]), **options)
    left, paused = len(requests), []
    for _ in range(50_000):
        paused += rollout.step(rng, steps, lambda _: rng.random() < 0.02)
        if paused and rng.random() < 0.5:
            request = paused.pop(rng.randrange(len(paused)))
            if request.room_left > 1 and rng.random() < 0.7:
                request.append([rng.randrange(10**9) for _ in range(rng.randrange(request.room_left))])
                rollout.scheduler.submit(request)
            else:
                rollout.scheduler.release(request)
                left -= 1
        if not left:
            break
    assert not left
    assert rollout.most_rows <= rollout.capacity.rows
    free = {window: sorted(pages) for window, pages in rollout.scheduler._free_pages.items()}
    assert free == {window: list(range(1, pages + 1)) for window, pages in rollout.capacity.pages.items()}


def test_a_prompt_is_read_once_and_waiting_rows_take_the_places_of_finished_ones():
    requests = groups(random.Random(0), [101, 51], 8, 200)
    rollout = Rollout(requests, 4, [None], math.inf)
    rollout.run({request: 200 if index == 0 else 10 for index, request in enumerate(requests)})
    assert (rollout.prefilled, rollout.decode_steps) == (150, 200)


def test_the_last_rows_of_many_prompts_keep_the_batch_full():
    requests = groups(random.Random(0), [5] * 4, 4, 100)
    rollout = Rollout(requests, 4, [None], math.inf)
    rollout.run({request: 1 if index % 4 else 100 for index, request in enumerate(requests)})
    assert rollout.decode_steps < 110


def test_pages_go_to_tokens_that_exist():
    rng, steps = random.Random(0), []
    lengths = [rng.randint(20, 700) for _ in range(32)]
    for limit in (math.inf, 0):  # The second cache holds one sequence at the cap.
        requests = groups(rng, [128] * 4, 8, 16384)
        (rollout := Rollout(requests, 32, [None], limit, 512)).run(dict(zip(requests, lengths, strict=True)))
        steps.append(rollout.decode_steps)
    assert rollout.capacity.pages[None] == (128 + 16384) // PAGE
    assert steps == [max(lengths)] * 2


def test_a_window_holds_few_pages_at_any_length():
    assert choose_capacity([4000], [30_000] * 8, 8, {None: 1, 128: 1}, math.inf).pages[128] * PAGE <= 10 * 160


def test_a_request_that_the_cache_was_not_made_for_is_refused():
    rollout = Rollout([Request((1, 2), 5, "")], 1, [None], math.inf)
    with pytest.raises(ValueError, match="longer than those"):
        rollout.scheduler.submit(Request((1, 2), 6, ""))
