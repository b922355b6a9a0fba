"""One rollout with continuous batching. It joins the scheduler, the runner and the sampler."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from ..model.policy import Policy
from .capacity import BURST, PREFILL_TOKENS, Capacity, pages_for
from .decode_batch import BatchShape, DecodeBatch
from .graphs import StepGraphs
from .requests import Request, StopRule
from .runner import CacheLayout, ModelRunner
from .sampler import Sampler
from .scheduler import Row, Scheduler, Span

_FEWEST_GRAPH_ROWS, _GRAPH_ROW_STEP = 8, 32  # Graphs are for 8, 16 or 32 rows, and then for multiples of 32.

Draws = list[list[float]]  # These are a row's (token, log-probability, entropy) at some places in turn.


class PagedSession:
    """A `Session` over a paged KV cache. With a `graph_stream`, decode steps are captured there and replayed.

    `counts` gains the "tokens" that are sampled, and the "sweeps" of the true weights that each row took for them.
    """

    def __init__(
        self,
        policy: Policy,
        layout: CacheLayout,
        capacity: Capacity,
        sampler: Sampler,
        stop_rule: StopRule,
        cpu_kernels: bool = False,
        graph_stream: torch.cuda.Stream | None = None,
        counts: Counter[str] | None = None,
    ) -> None:
        self._counts = Counter[str]() if counts is None else counts
        self._capacity, self._sampler, self._stop_rule, self._device = capacity, sampler, stop_rule, policy.device
        prefill_tokens = PREFILL_TOKENS.get(self._device.type, PREFILL_TOKENS["cpu"])
        self._scheduler = Scheduler(capacity, prefill_tokens, layout.states is not None, layout.can_continue)
        self._runner = ModelRunner(policy, layout, capacity, cpu_kernels)
        self._graphs = None if graph_stream is None else StepGraphs(graph_stream)
        self._batches: dict[BatchShape, DecodeBatch] = {}
        # For the repetition penalty, each slot marks the tokens of its sequence.
        self._seen = sampler.new_seen(capacity.slots + 1)
        self._marked: dict[int, tuple[Span, int]] = {}

    def submit(self, request: Request) -> None:
        self._scheduler.submit(request)

    def release(self, request: Request) -> None:
        self._scheduler.release(request)

    def step(self) -> list[Request]:
        """Run one prefill if any request needs it, and otherwise decode steps. Return the requests that are done."""
        if chunks := self._scheduler.next_prefill():
            self._runner.prefill(chunks)
            for chunk in chunks:
                self._scheduler.advance(chunk.span, len(chunk.token_ids))
            return []
        done = []
        for (request, _, suffix), draws in zip(*self._sample(), strict=True):
            self._scheduler.advance(suffix, taken := self._stop_rule.record(request, draws))
            self._counts.update(tokens=taken, sweeps=1 if self._graphs is None else taken)
            if request.is_done:
                # The device knows stop tokens and the room, but not stop strings.
                is_by_string = request.room_left > 0 and request.token_ids[-1] not in self._stop_rule.token_ids
                self._scheduler.pause(request, ran_past_end=is_by_string and taken < len(draws))
                done.append(request)
        return done

    def _sample(self) -> tuple[list[Row], list[Draws]]:
        """Return the running rows, and the next draws of each."""
        # An eager step takes far longer than a wait, so only graphs run ahead of the host.
        most_steps = 1 if self._graphs is None else BURST
        rows = self._scheduler.next_decode(most_steps)
        steps = min(most_steps, max((row.request.room_left for row in rows), default=0))
        return rows, self._decode(rows, steps) if rows else []

    def _decode(self, rows: Sequence[Row], steps: int) -> list[Draws]:
        """Take some steps, and return each row's draws."""
        batch = self._batch_for(rows)
        batch.load(rows)
        for request, prefix, suffix in rows:
            self._runner.start_suffix(prefix, suffix)
            if self._seen is not None and self._marked.get(suffix.slot) != (suffix, request.turn_start):
                self._marked[suffix.slot] = suffix, request.turn_start
                self._sampler.mark(self._seen[suffix.slot], [*request.prompt, *request.token_ids])
        for _ in range(steps):
            if self._graphs is None:
                self._decode_step(batch)
            else:
                self._graphs.run(batch.shape, partial(self._decode_step, batch))
        return batch.results[:steps, : len(rows)].transpose(0, 1).tolist()  # The host waits here, and nowhere else.

    def _decode_step(self, batch: DecodeBatch) -> None:
        logits, uniforms = self._runner.decode(batch), batch.uniforms.index_select(0, batch.step)[0]
        seen = None if self._seen is None else self._seen[batch.slots]
        drawn = self._sampler.draw(logits, uniforms, batch.turn_lengths, seen)
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, batch.slots * self._seen.shape[1] + drawn.tokens, True)
        batch.advance(drawn, self._sampler.is_stop[drawn.tokens])

    def _batch_for(self, rows: Sequence[Row]) -> DecodeBatch:
        """Return a batch that holds the rows. A graph's is padded, so that few graphs are needed."""
        # A row that has stopped goes on writing one place past its end.
        steps, count = 1 if self._graphs is None else BURST, len(rows)
        prefix_pages = pages_for(max(row.prefix.length for row in rows) + 1)
        suffix_pages = pages_for(max(row.suffix.length for row in rows) + steps + 1)
        if self._graphs is not None:
            count = -(-count // _GRAPH_ROW_STEP) * _GRAPH_ROW_STEP if count > _GRAPH_ROW_STEP else _power_of_2(count)
            count = min(max(count, _FEWEST_GRAPH_ROWS), self._capacity.rows)
            prefix_pages = pages_for(self._capacity.longest_prompt)
            longest = pages_for(self._capacity.longest_completion + 1)
            suffix_pages = min(_power_of_2(suffix_pages), longest) if self._runner.reads_whole_tables else longest
        if (shape := BatchShape(count, steps, prefix_pages, suffix_pages)) not in self._batches:
            if self._graphs is None:
                self._batches.clear()
            self._batches[shape] = DecodeBatch(shape, list(self._capacity.pages), self._device)
        return self._batches[shape]


def _power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
