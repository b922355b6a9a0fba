"""The inputs of decode steps, in one buffer whose address a CUDA graph can hold."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..model.uploads import staged
from .capacity import Window
from .sampler import Draw
from .scheduler import Row


class BatchShape(NamedTuple):
    """The sizes of a `DecodeBatch`. The last two are the widths of its page tables."""

    rows: int
    steps: int
    prefix_pages: int
    suffix_pages: int


class DecodeBatch:
    """The rows of some decode steps, on the device. The steps advance it there. Rows past those loaded are padding.

    Attributes:
        tokens: Each row's newest token, which is not cached yet. This and the next eight are [rows].
        prefix_lengths: The cached tokens of its prefix.
        lengths: The cached tokens of its suffix.
        turn_lengths: The tokens that it has sampled in this turn.
        room_left: How many more it may sample. It is 0 once the row has stopped, and for padding.
        slots: Its suffix's slot.
        rows_before: How many rows before it have its prefix.
        rows_from_here: How many rows have its prefix, from itself on.
        first_positions: The position of its suffix's first token. After Qwen's images, that is below the length.
        uniforms: The random numbers, [steps, rows].
        tables: For each window, the page tables of the prefixes and of the suffixes, [rows, pages].
        step: The number of steps since `load`, [1].
        results: Each step's token, log-probability and entropy, [steps, rows, 3].
    """

    def __init__(self, shape: BatchShape, windows: Sequence[Window], device: torch.device) -> None:
        self.shape, self._windows = shape, windows
        tables = [(shape.rows, shape.prefix_pages), (shape.rows, shape.suffix_pages)] * len(windows)
        self._shapes = [(9, shape.rows), (shape.steps, shape.rows), (2,), *tables]
        self._buffer = torch.empty(sum(map(math.prod, self._shapes)), dtype=torch.int64, device=device)
        columns, uniforms, step, self.tables = self._parts(self._buffer)
        self.tokens, self.prefix_lengths, self.lengths, self.turn_lengths, self.room_left, *rest = columns
        self.slots, self.rows_before, self.rows_from_here, self.first_positions = rest
        self.uniforms, self.step = uniforms.view(torch.float64), step[:1]
        self.results = torch.empty(shape.steps, shape.rows, 3, dtype=torch.float64, device=device)

    def load(self, rows: Sequence[Row], drafts: Sequence[Sequence[int]] | None = None) -> None:
        """Fill the batch with one copy from the host. With `drafts`, each row is as if it had sampled its draft."""
        host = numpy.zeros(len(self._buffer), numpy.int64)
        columns, uniforms, _, tables = self._parts(host)
        runs = [len(list(run)) for _, run in groupby(rows, lambda row: row.prefix)]
        places = [(rank, count - rank) for count in runs for rank in range(count)]
        for index, (request, prefix, suffix) in enumerate(rows):
            draft = drafts[index] if drafts else ()
            offset, token = len(draft), (draft or request.last_tokens(1))[-1]
            lengths = prefix.length, suffix.length + offset, request.turn_length + offset, request.room_left - offset
            first_position = prefix.length + (request.images.shift if request.images else 0)
            columns[:, index] = token, *lengths, suffix.slot, *places[index], first_position
            uniforms.view(numpy.float64)[:, index] = request.next_uniforms(offset + self.shape.steps)[offset:]
            for window, pair in tables.items():
                for table, pages in zip(pair, (prefix.pages[window], suffix.pages[window]), strict=True):
                    table[index, : len(pages)] = pages
        self._buffer.copy_(staged(host, self._buffer.device), non_blocking=True)

    def advance(self, draws: Draw, is_stop: Tensor) -> None:
        """Record a step's tokens, log-probabilities and entropy. A row that had stopped stays as it is."""
        self.results.index_copy_(0, self.step, draws.stacked()[None])
        is_running = self.room_left > 0
        self.tokens.copy_(draws.tokens.where(is_running, self.tokens))
        self.lengths += is_running
        self.turn_lengths += 1
        self.room_left.sub_(1).mul_(is_running & ~is_stop)
        self.step += 1

    def _parts(self, buffer: Any) -> tuple[Any, Any, Any, Mapping[Window, tuple[Any, Any]]]:
        """Cut a flat tensor or array into the columns, the random numbers, the step and the page tables."""
        parts, end = [], 0
        for shape in self._shapes:
            parts.append(buffer[end : (end := end + math.prod(shape))].reshape(shape))
        tables = dict(zip(self._windows, zip(parts[3::2], parts[4::2], strict=True), strict=True))
        return parts[0], parts[1], parts[2], tables
