"""A decode step's attention on a GPU, straight from the pages of the KV cache. Lengths are read on the device.

The first kernel attends to parts of each prefix and each suffix. Rows that share a prefix read it together, as in
Hydragen (Juravsky et al., 2024). The second joins the parts by their log-sum-exp, and adds and stores the new token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...model.forward.attention import Scoring
from ...model.forward.blocks import NO_WINDOW
from ...model.forward.triton_attention import (
    add_keys,
    capped,
    load_rows,
    product,
    shape_constants,
    store_rows,
    tile_size,
)
from ..capacity import PAGE
from ..decode_batch import DecodeBatch
from ..kv_cache import Pool

_PROGRAMS = 512  # Sequences are split until there are about this many programs, which fill an H100.
_MOST_SPLITS, _PAGES_PER_SPLIT = 16, 16


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, pool: Pool, batch: DecodeBatch) -> Tensor:
    """The `DecodeKernel` for layers that `suits_triton` accepts."""
    (rows, heads, _), (_, key_heads, value_width), shape = query.shape, value.shape, batch.shape
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    wanted = min(_PROGRAMS // (rows * key_heads), max(shape.prefix_pages, shape.suffix_pages) // _PAGES_PER_SPLIT)
    splits = min(max(wanted, 1), _MOST_SPLITS)
    parts = query.new_empty(2 * splits, rows, heads, value_width, dtype=torch.float32)
    log_sums, output = parts.new_empty(parts.shape[:3]), query.new_empty(rows, heads, value_width)
    inputs = (
        *batch.tables[scoring.window],
        batch.prefix_lengths,
        batch.lengths,
        batch.room_left,
        batch.rows_before,
        batch.rows_from_here,
    )
    prefix_table, suffix_table, prefix_lengths, lengths, room_left, rows_before, rows_from_here = (
        t.to(query.device) for t in inputs
    )
    constants = shape_constants(query, key, value, scoring) | {"PAGE": PAGE}
    group, tile = triton.next_power_of_2(heads // key_heads), tile_size(max(key.shape[2], value_width), key.itemsize)
    sizes = rows, pool.keys.shape[1], shape.suffix_pages, splits, float(scoring.scale)
    with torch.cuda.device(query.device):
        attend_to_parts[rows, key_heads, 2 * splits](
            *(
                query,
                *pool,
                parts,
                log_sums,
                prefix_table,
                suffix_table,
                prefix_lengths,
                lengths,
                room_left,
                rows_before,
                rows_from_here,
            ),
            *(*sizes, shape.prefix_pages, scoring.window or NO_WINDOW),
            **constants,
            QUERIES=max(min(4 * group, tile), group, 16),
            TILE=tile,
            num_stages=2,
        )
        join_parts[rows, key_heads](
            *(query, key, value, *pool, parts, log_sums, output, suffix_table, lengths, room_left),
            *(query if scoring.sinks is None else scoring.sinks, *sizes),
            **constants,
            QUERIES=group,
            HAS_SINKS=scoring.sinks is not None,
        )
    return output


_SIZES = ("rows", "pages", "suffix_pages", "splits")  # They change between batches, which must not compile again.


@triton.jit(do_not_specialize=[*_SIZES, "prefix_pages"])
def attend_to_parts(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, parts: tl.tensor, log_sums: tl.tensor,
    prefix_table: tl.tensor, suffix_table: tl.tensor, prefix_lengths: tl.tensor, lengths: tl.tensor,
    room_left: tl.tensor, rows_before: tl.tensor, rows_from_here: tl.tensor, rows: tl.tensor, pages: tl.tensor,
    suffix_pages: tl.tensor, splits: tl.tensor, scale: tl.tensor, prefix_pages: tl.tensor, window: tl.tensor,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one part of a row's cached tokens, in one key head. The first `splits` parts are of its prefix."""
    row, key_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    is_prefix, together = part < splits, QUERIES // GROUP
    # The first of the rows that go together does the prefix for all. A row that has stopped needs no suffix.
    count = tl.where(tl.load(rows_before + row) % together == 0, tl.minimum(tl.load(rows_from_here + row), together), 0)
    count = tl.where(is_prefix, count, tl.minimum(tl.load(room_left + row), 1)).to(tl.int32)
    if count > 0:
        local = tl.arange(0, QUERIES)
        query_rows, is_query = (row + local // GROUP) * HEADS + key_head * GROUP + local % GROUP, local < count * GROUP
        queries = load_rows(query, query_rows, is_query, KEY, KEY_PAD)
        end = tl.where(is_prefix, tl.load(prefix_lengths + row), tl.load(lengths + row)).to(tl.int32)
        # This is the first token of the span that each query still has in its window.
        oldest = tl.load(lengths + row + local // GROUP, is_query, 0).to(tl.int32) + tl.where(is_prefix, end, 0)
        oldest = tl.where(is_query, tl.maximum(oldest - window + 1, 0), end)
        start = tl.minimum(tl.min(oldest), end)
        size = tl.cdiv(end - start, splits * TILE) * TILE
        start += part % splits * size
        end = tl.minimum(start + size, end)
        table = suffix_table + row * suffix_pages
        if is_prefix:
            table = prefix_table + row * prefix_pages
        largest, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
        sums = tl.zeros([QUERIES, VALUE_PAD], tl.float32)
        for at in range(start, end, TILE):
            tokens = at + tl.arange(0, TILE)
            is_token = tokens < end
            places = (key_head * pages + tl.load(table + tokens // PAGE, is_token, 0)) * PAGE + tokens % PAGE
            scores = capped(product(queries, tl.trans(load_rows(keys, places, is_token, KEY, KEY_PAD))) * scale, CAP)
            is_seen = is_token[None, :] & (tokens[None, :] >= oldest[:, None])
            tile_values = load_rows(values, places, is_token, VALUE, VALUE_PAD)
            largest, total, sums = add_keys(scores, is_seen, tile_values, largest, total, sums)
        total, part_rows = tl.maximum(total, 1e-30), part * rows * HEADS + query_rows
        store_rows(parts, part_rows, is_query, sums / total[:, None], VALUE, VALUE_PAD)
        tl.store(log_sums + part_rows, largest + tl.log(total), is_query)


@triton.jit(do_not_specialize=_SIZES)
def join_parts(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor, parts: tl.tensor,
    log_sums: tl.tensor, output: tl.tensor, suffix_table: tl.tensor, lengths: tl.tensor, room_left: tl.tensor,
    sinks: tl.tensor, rows: tl.tensor, pages: tl.tensor, suffix_pages: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, PAGE: tl.constexpr, QUERIES: tl.constexpr, HAS_SINKS: tl.constexpr,
) -> None:  # fmt: skip
    """Finish one key head of a row. A row that has stopped attends to its new token alone, and stores nothing."""
    row, key_head, local, one = tl.program_id(0), tl.program_id(1), tl.arange(0, QUERIES), tl.arange(0, 1)
    query_rows, is_query = row * HEADS + key_head * GROUP + local, local < GROUP
    new_row, is_running = row * (HEADS // GROUP) + key_head + one, tl.load(room_left + row) > 0
    new_key = load_rows(key, new_row, one == 0, KEY, KEY_PAD)
    new_value = load_rows(value, new_row, one == 0, VALUE, VALUE_PAD)
    if is_running:
        length = tl.load(lengths + row)
        page = tl.load(suffix_table + row * suffix_pages + length // PAGE)
        place = (key_head * pages + page) * PAGE + length % PAGE + one
        store_rows(keys, place, one == 0, new_key, KEY, KEY_PAD)
        store_rows(values, place, one == 0, new_value, VALUE, VALUE_PAD)

    queries = load_rows(query, query_rows, is_query, KEY, KEY_PAD).to(tl.float32)
    largest, total = capped(tl.sum(queries * new_key.to(tl.float32), 1) * scale, CAP), tl.full([QUERIES], 1, tl.float32)
    sums = tl.zeros([QUERIES, VALUE_PAD], tl.float32) + new_value.to(tl.float32)
    for part in range(0, tl.where(is_running, 2 * splits, 0)):
        part_rows = part * rows * HEADS + query_rows
        log_sum = tl.load(log_sums + part_rows, is_query, 0.0)
        new_largest = tl.maximum(largest, log_sum)
        weight, decay = tl.exp(log_sum - new_largest), tl.exp(largest - new_largest)
        sums = sums * decay[:, None] + load_rows(parts, part_rows, is_query, VALUE, VALUE_PAD) * weight[:, None]
        largest, total = new_largest, total * decay + weight
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + key_head * GROUP + local, is_query, 0.0).to(tl.float32) - largest)
    store_rows(output, query_rows, is_query, sums / total[:, None], VALUE, VALUE_PAD)
