"""A rollout in which each sweep of the true weights checks a draft of several tokens for each row.

The draft and the true model sample with the same noise. A row keeps the true model's samples, up to and including the
first that differs from the draft. So its tokens are those of plain decoding, whatever the draft.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor

from ...model.uploads import upload
from ..capacity import FEWEST_DRAWN, PREFILL_TOKENS, pages_for
from ..decode_batch import BatchShape, DecodeBatch
from ..paged_session import Draws, PagedSession
from ..requests import Request
from ..scheduler import Chunk, Row
from .draft_model import DraftModel
from .length import DraftLength, Speculation
from .lookup import Lookup

_Place = tuple[Row, Sequence[int]]  # This is where a token is drawn: after a row's tokens, and some that are drafted.


class SpeculativeSession(PagedSession):
    """A `PagedSession` for a model with no recurrent layers. With no `draft_model`, drafts are looked up."""

    def __init__(self, speculation: Speculation, draft_model: DraftModel | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._length, self._draft_model, self._lookup = DraftLength(speculation), draft_model, Lookup()
        self._most_checked = PREFILL_TOKENS.get(self._device.type, PREFILL_TOKENS["cpu"])

    def submit(self, request: Request) -> None:
        super().submit(request)
        if self._draft_model is None:
            self._lookup.add(request)

    def _sample(self) -> tuple[list[Row], list[Draws]]:
        if not (rows := self._scheduler.next_decode(1)):
            return [], []
        wanted = min(self._length.choose(len(rows)), max(self._most_checked // len(rows) - 1, 0))
        if self._seen is not None:
            for request, _, suffix in rows:
                self._sampler.mark(self._seen[suffix.slot], [*request.prompt, *request.token_ids])
        length = self._scheduler.reserve(rows, wanted + 1) - 1
        drafts = self._draft(rows, [min(length, row.request.room_left - 1) for row in rows])
        draws = self._verify(rows, drafts)
        rejected = sum(len(drawn) <= len(draft) for drawn, draft in zip(draws, drafts, strict=True))
        self._length.record(sum(len(drawn) - 1 for drawn in draws), rejected)
        return rows, draws

    def _draft(self, rows: Sequence[Row], lengths: Sequence[int]) -> list[list[int]]:
        """Return each row's draft. It ends before a stop token, as nothing follows that."""
        stop_ids = self._stop_rule.token_ids
        if self._draft_model is None:
            found = (self._lookup.draft(row.request, length) for row, length in zip(rows, lengths, strict=True))
            return [list(takewhile(lambda token: token not in stop_ids, draft)) for draft in found]
        drafts: list[list[int]] = [[] for _ in rows]
        drafting = [index for index, length in enumerate(lengths) if length]
        with self._draft_model.running():
            while drafting:
                batch = self._batch_of(places := [(rows[index], drafts[index]) for index in drafting])
                draws = self._draw(self._runner.decode(batch), batch.uniforms[0], batch.turn_lengths, places)
                tokens = {
                    index: int(token)
                    for index, (token, *_) in zip(drafting, draws, strict=True)
                    if token not in stop_ids
                }
                for index, token in tokens.items():
                    drafts[index].append(token)
                drafting = [index for index in tokens if len(drafts[index]) < lengths[index]]
        return drafts

    def _verify(self, rows: Sequence[Row], drafts: Sequence[Sequence[int]]) -> list[Draws]:
        """Run the true model over the drafts, which overwrites their keys and values. Return what each row keeps."""
        owners = [index for index, draft in enumerate(drafts) for _ in range(len(draft) + 1)]
        places = [(row, draft[:end]) for row, draft in zip(rows, drafts, strict=True) for end in range(len(draft) + 1)]
        chunks = [
            Chunk([*row.request.last_tokens(1), *draft], row.suffix, row.prefix)
            for row, draft in zip(rows, drafts, strict=True)
        ]
        hidden = self._runner.verify(batch := self._batch_of(places), chunks)

        # The head and the sampler take the earliest places first, and skip those after a rejected token.
        kept: list[Draws] = [[] for _ in rows]
        has_ended: set[int] = set()
        waiting, size = sorted(range(len(places)), key=lambda at: len(places[at][1])), max(len(rows), FEWEST_DRAWN)
        while block := waiting[:size]:
            chosen = upload(block, self._device)
            logits = self._runner.logits(hidden[chosen.to(hidden.device)])
            draws = self._draw(
                logits, batch.uniforms[0, chosen], batch.turn_lengths[chosen], [places[at] for at in block]
            )
            for at, drawn in zip(block, draws, strict=True):
                if (index := owners[at]) not in has_ended:
                    offset, draft = len(kept[index]), drafts[index]
                    kept[index].append(drawn)
                    if offset == len(draft) or drawn[0] != draft[offset]:
                        has_ended.add(index)
            waiting = [at for at in waiting[size:] if owners[at] not in has_ended]
        return kept

    def _batch_of(self, places: Sequence[_Place]) -> DecodeBatch:
        rows = [row for row, _ in places]
        prefix_pages = pages_for(max(row.prefix.length for row in rows) + 1)
        suffix_pages = max(len(pages) for row in rows for pages in row.suffix.pages.values())
        batch = DecodeBatch(
            BatchShape(len(rows), 1, prefix_pages, suffix_pages), list(self._capacity.pages), self._device
        )
        batch.load(rows, [draft for _, draft in places])
        return batch

    def _draw(self, logits: Tensor, uniforms: Tensor, turn_lengths: Tensor, places: Sequence[_Place]) -> Draws:
        seen = None
        if self._seen is not None:  # The drafts are padded with a token that the row has had.
            width = 1 + max(len(draft) for _, draft in places)
            drafted = [[*draft, *row.request.last_tokens(1) * (width - len(draft))] for row, draft in places]
            seen = self._seen[upload([row.suffix.slot for row, _ in places], self._device)]
            seen.scatter_(1, upload(drafted, self._device), True)
        return self._sampler.draw(logits, uniforms, turn_lengths, seen).stacked().tolist()
