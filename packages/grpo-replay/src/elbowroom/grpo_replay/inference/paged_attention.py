"""Attention over the paged KV cache, for a prefill and for a decode step. Both also store their new keys."""

from collections.abc import Callable, Sequence

import numpy
import torch
from torch import Tensor

from ..model.forward.attention import Scoring
from ..model.forward.block_attention import BlockAttention
from ..model.forward.blocks import NO_WINDOW, Block, sequence_blocks
from ..model.uploads import upload
from .capacity import PAGE, Window
from .decode_batch import DecodeBatch
from .kv_cache import Pool
from .scheduler import Chunk, Span

# It takes a query, key and value of [rows, heads, width], and returns [rows, heads, width].
DecodeKernel = Callable[[Tensor, Tensor, Tensor, Scoring, Pool, DecodeBatch], Tensor]

GATHERED_TOKENS = 4096  # `gathering_attention` copies this many tokens at a time, or one row's.


class PrefillAttention:
    """Attention for chunks that lie in one row, in the layers of one window. Cached keys are copied behind the new."""

    def __init__(self, chunks: Sequence[Chunk], window: Window, device: torch.device) -> None:
        reach, blocks, new, cached = (window or NO_WINDOW) - 1, list[Block](), [], []
        self._reread = len(chunks[0].reread)  # Such a chunk comes alone, and reads nothing from the cache.
        query_end, key_end = 0, sum(len(chunk.token_ids) for chunk in chunks)
        for chunk in chunks:
            token_ids, span, prefix, reread, images = chunk
            two_way = images.two_way_in(chunk.positions) if images else ()
            queries, first_key = range(query_end, query_end := query_end + len(reread) + len(token_ids)), key_end
            new.append(_places(span, window, span.length, span.length + len(token_ids)))
            for part, part_reach in [*([(prefix, reach - span.length)] if prefix else []), (span, reach)]:
                cached.append(_places(part, window, max(part.length - (0 if reread else part_reach), 0), part.length))
                key_end += cached[-1].shape[1]
            blocks += sequence_blocks(queries, [range(first_key, key_end)], two_way)
        self._new, self._cached = (upload(numpy.concatenate(places, 1), device) for places in (new, cached))
        self._attention = BlockAttention(blocks)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, pool: Pool) -> Tensor:
        pages, offsets = self._new.to(key.device)
        pool.write(pages, offsets, key[0, :, self._reread :], value[0, :, self._reread :])
        if self._cached.shape[1]:
            pages, offsets = self._cached.to(key.device)
            pairs = (key, pool.keys), (value, pool.values)
            key, value = (torch.cat([new, stored[None, :, pages, offsets]], 2) for new, stored in pairs)
        return self._attention(query, key, value, scoring)


def _places(span: Span, window: Window, start: int, end: int) -> numpy.ndarray:
    """Return the pages and the offsets of some of a span's tokens, [2, tokens]."""
    pages, offsets = numpy.divmod(numpy.arange(start, end), PAGE)
    return numpy.stack([numpy.asarray(span.pages[window], numpy.int64)[pages], offsets])


def store_new_tokens(key: Tensor, value: Tensor, scoring: Scoring, pool: Pool, batch: DecodeBatch) -> None:
    """Write each row's key and value, [rows, heads, width], at the end of its suffix."""
    lengths = batch.lengths.to(key.device)
    pages = batch.tables[scoring.window][1].to(key.device).gather(1, lengths[:, None] // PAGE)[:, 0]
    pool.write(pages, lengths % PAGE, key.transpose(0, 1), value.transpose(0, 1))


def gathering_attention(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, pool: Pool, batch: DecodeBatch
) -> Tensor:
    """The `DecodeKernel` in plain PyTorch, which copies each row's pages out of the pool. The host never waits."""
    prefix_pages, suffix_pages = (table.to(query.device) for table in batch.tables[scoring.window])
    prefix_lengths, lengths = (column.to(query.device)[:, None] for column in (batch.prefix_lengths, batch.lengths))
    store_new_tokens(key, value, scoring, pool, batch)

    in_prefix, in_suffix = (torch.arange(t.shape[1] * PAGE, device=t.device) for t in (prefix_pages, suffix_pages))
    to_prefix = (prefix_lengths + lengths - in_prefix).masked_fill_(in_prefix >= prefix_lengths, -1)
    distance = torch.cat([to_prefix, lengths - in_suffix], 1)
    is_hidden = (distance < 0) | (distance >= (scoring.window or NO_WINDOW))
    by_row = query, torch.cat([prefix_pages, suffix_pages], 1), is_hidden
    pieces = zip(*(tensor.split(max(GATHERED_TOKENS // distance.shape[1], 1)) for tensor in by_row), strict=True)
    with torch.autocast(query.device.type, enabled=False):
        return torch.cat([_attend(scoring, pool, *piece) for piece in pieces]).to(value.dtype)


def _attend(scoring: Scoring, pool: Pool, query: Tensor, pages: Tensor, is_hidden: Tensor) -> Tensor:
    """Attend from each row's query to the tokens in its pages. Sums are in float32, as some scores reach 1e4."""
    heads, dtype = len(pool.keys), torch.promote_types(query.dtype, torch.float32)
    # These three are [key heads, rows, tokens or the query heads of each, width].
    keys, values = (t.index_select(1, pages.flatten()).view(heads, *is_hidden.shape, -1).to(dtype) for t in pool)
    grouped = torch.unflatten(query, 1, (heads, -1)).transpose(0, 1).to(dtype)
    scores = scoring.capped(grouped @ keys.mT * scoring.scale).masked_fill_(is_hidden[:, None], -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(heads, 1, -1, 1).expand(-1, len(query), -1, -1)], -1)
    output = scores.softmax(-1)[..., : is_hidden.shape[1]] @ values.masked_fill_(is_hidden[..., None], 0)
    return output.transpose(0, 1).flatten(1, 2)
