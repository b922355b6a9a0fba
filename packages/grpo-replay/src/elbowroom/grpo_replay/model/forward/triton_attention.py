"""Block attention in Triton: flash attention whose tiles come from a table, with windows and soft caps.

Tensors are contiguous, [tokens, heads, width]. Each program owns one tile of queries or of keys, so no sum is atomic,
and results repeat bit for bit.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..uploads import upload
from .attention import Scoring
from .blocks import NO_WINDOW, Block


def tile_size(width: int, itemsize: int) -> int:
    """Return the tokens in a tile. The operands of backward then fit in the 99 KiB of shared memory of sm_86."""
    most = 64 if itemsize == 2 else 16  # float32 does not use the tensor cores, and larger tiles of it spill registers.
    return max(min(most, 2**14 // (triton.next_power_of_2(width) * itemsize)), 16)


class TritonAttention:
    """Launches the kernels. It has the methods of `TiledAttention`."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._tables: dict[Any, tuple[Tensor, Tensor]] = {}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, _: int) -> tuple[Tensor, Tensor]:
        output = query.new_empty(*query.shape[:2], value.shape[2])
        log_sum = query.new_empty(query.shape[:2], dtype=torch.float32)
        self._launch(attend_forward, False, scoring, query, key, value, output, log_sum)
        return output, log_sum

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor, *rest: Any
    ) -> list[Tensor]:
        # A key that no query sees is in no tile, so those gradients start at zero.
        for_query, for_key, for_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        saved = query, key, value, grad, log_sum, torch.empty_like(log_sum)
        self._launch(attend_backward_queries, False, rest[0], *saved, output, for_query)
        self._launch(attend_backward_keys, True, rest[0], *saved, for_key, for_value)
        return [for_query, for_key, for_value]

    def _launch(self, kernel: Any, by_keys: bool, scoring: Scoring, *tensors: Tensor) -> None:
        query, key, value = tensors[:3]
        tile = tile_size(max(key.shape[2], value.shape[2]), query.itemsize)
        if (name := (by_keys, tile, query.device)) not in self._tables:
            tiles, seen = _tables(self._blocks, by_keys, tile)
            self._tables[name] = upload(tiles, query.device), upload(seen, query.device)
        tables = self._tables[name]
        with torch.cuda.device(query.device):
            kernel[len(tables[0]), (key if by_keys else query).shape[1]](
                *tensors,
                *tables,
                float(scoring.scale),
                scoring.window or NO_WINDOW,
                **shape_constants(query, key, value, scoring),
                TILE=tile,
                num_warps=8 if by_keys else 4,
                num_stages=2,
            )


def shape_constants(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> dict[str, Any]:
    """Return the constants that all attention kernels take. Heads are the second dimension, and widths the last."""
    return {
        "CAP": float(scoring.soft_cap or 0),
        "HEADS": query.shape[1],
        "GROUP": query.shape[1] // key.shape[1],
        "KEY": key.shape[-1],
        "VALUE": value.shape[-1],
        "KEY_PAD": triton.next_power_of_2(key.shape[-1]),
        "VALUE_PAD": triton.next_power_of_2(value.shape[-1]),
    }


def _tables(blocks: Sequence[Block], by_keys: bool, tile: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return a row of [start, count, first, end] for each tile, and the ranges that `first:end` picks for it.

    A range is [start, count, shift], and has the keys that a tile of queries sees, or the other way round.
    """
    partners: dict[range, list[tuple[range, int]]] = {}
    for queries, keys, shift in blocks:
        partners.setdefault(keys if by_keys else queries, []).append((queries if by_keys else keys, shift))
    tiles: list[list[int]] = []
    seen: list[list[int]] = []
    for tokens, others in partners.items():
        for at in range(0, len(tokens), tile):
            tiles.append([tokens[at], min(tile, len(tokens) - at), len(seen), len(seen) + len(others)])
            seen += [[other.start, len(other), shift - at if by_keys else shift + at] for other, shift in others]
    return tiles, seen


@triton.jit
def load_rows(pointer: tl.tensor, rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr, PAD: tl.constexpr) -> Any:
    """Load rows of `WIDTH` elements as [rows, PAD], with zeros where there is nothing."""
    columns = tl.arange(0, PAD)[None, :]
    return tl.load(pointer + rows.to(tl.int64)[:, None] * WIDTH + columns, is_row[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def store_rows(
    pointer: tl.tensor, rows: tl.tensor, is_row: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, PAD: tl.constexpr
) -> None:
    columns = tl.arange(0, PAD)[None, :]
    places = pointer + rows.to(tl.int64)[:, None] * WIDTH + columns
    tl.store(places, values.to(pointer.dtype.element_ty), is_row[:, None] & (columns < WIDTH))


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> Any:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def capped(scores: tl.tensor, CAP: tl.constexpr) -> Any:
    if CAP > 0:
        scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)  # This is CAP * tanh(scores / CAP).
    return scores


@triton.jit
def add_keys(
    scores: tl.tensor, is_seen: tl.tensor, values: tl.tensor, largest: tl.tensor, total: tl.tensor, output: tl.tensor
) -> Any:
    """Add some keys to a running softmax: each query's largest score, its sum of weights, and its sum of values."""
    scores = tl.where(is_seen, scores, -float("inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
    return new_largest, total * decay + tl.sum(weights, 1), output * decay[:, None] + product(weights, values)


@triton.jit
def _table_row(table: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> Any:
    at = table + index * WIDTH
    return tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32), tl.load(at + 2).to(tl.int32)


@triton.jit
def _for_scores(
    scores: tl.tensor, weights: tl.tensor, for_weights: tl.tensor, mean: tl.tensor, scale: tl.tensor, CAP: tl.constexpr
) -> Any:
    """Return the gradient of the products of queries and keys, from that of the weights."""
    result = weights * (for_weights - mean) * scale
    if CAP > 0:
        result *= 1 - (scores / CAP) * (scores / CAP)
    return result


@triton.jit
def attend_forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, output: tl.tensor, log_sum: tl.tensor, tiles: tl.tensor,
    ranges: tl.tensor, scale: tl.tensor, window: tl.tensor, CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from one tile of queries in one head."""
    tile, head, local = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    start, count, first = _table_row(tiles, tile, 4)
    rows, is_query = (start + local) * HEADS + head, local < count
    queries = load_rows(query, rows, is_query, KEY, KEY_PAD)
    largest, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, VALUE_PAD], tl.float32)
    for index in range(first, tl.load(tiles + tile * 4 + 3).to(tl.int32)):
        key_start, key_count, shift = _table_row(ranges, index, 3)
        for at in range(tl.maximum(shift - window + 1, 0), tl.minimum(shift + count, key_count), TILE):
            key_rows, is_key = (key_start + at + local) * (HEADS // GROUP) + head // GROUP, at + local < key_count
            distance = (shift - at) + local[:, None] - local[None, :]
            scores = capped(product(queries, tl.trans(load_rows(key, key_rows, is_key, KEY, KEY_PAD))) * scale, CAP)
            is_seen = (distance >= 0) & (distance < window) & is_key[None, :]
            values = load_rows(value, key_rows, is_key, VALUE, VALUE_PAD)
            largest, total, sums = add_keys(scores, is_seen, values, largest, total, sums)
    total = tl.where(is_query, total, 1.0)
    store_rows(output, rows, is_query, sums / total[:, None], VALUE, VALUE_PAD)
    tl.store(log_sum + rows, largest + tl.log(total), is_query)


@triton.jit
def attend_backward_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, grad: tl.tensor, log_sum: tl.tensor, means: tl.tensor,
    output: tl.tensor, for_query: tl.tensor, tiles: tl.tensor, ranges: tl.tensor, scale: tl.tensor, window: tl.tensor,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradient of one tile of queries in one head. It leaves `sum(grad * output)` in `means`."""
    tile, head, local = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    start, count, first = _table_row(tiles, tile, 4)
    rows, is_query = (start + local) * HEADS + head, local < count
    queries, grads = load_rows(query, rows, is_query, KEY, KEY_PAD), load_rows(grad, rows, is_query, VALUE, VALUE_PAD)
    mean = tl.sum(grads.to(tl.float32) * load_rows(output, rows, is_query, VALUE, VALUE_PAD).to(tl.float32), 1)
    tl.store(means + rows, mean, is_query)
    log_sums, sums = tl.load(log_sum + rows, is_query, 0.0), tl.zeros([TILE, KEY_PAD], tl.float32)
    for index in range(first, tl.load(tiles + tile * 4 + 3).to(tl.int32)):
        key_start, key_count, shift = _table_row(ranges, index, 3)
        for at in range(tl.maximum(shift - window + 1, 0), tl.minimum(shift + count, key_count), TILE):
            key_rows, is_key = (key_start + at + local) * (HEADS // GROUP) + head // GROUP, at + local < key_count
            distance = (shift - at) + local[:, None] - local[None, :]
            keys = load_rows(key, key_rows, is_key, KEY, KEY_PAD)
            scores = capped(product(queries, tl.trans(keys)) * scale, CAP)
            is_seen = (distance >= 0) & (distance < window) & is_key[None, :]
            weights = tl.exp(tl.where(is_seen, scores - log_sums[:, None], -float("inf")))
            for_weights = product(grads, tl.trans(load_rows(value, key_rows, is_key, VALUE, VALUE_PAD)))
            sums += product(_for_scores(scores, weights, for_weights, mean[:, None], scale, CAP), keys)
    store_rows(for_query, rows, is_query, sums, KEY, KEY_PAD)


@triton.jit
def attend_backward_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, grad: tl.tensor, log_sum: tl.tensor, means: tl.tensor,
    for_key: tl.tensor, for_value: tl.tensor, tiles: tl.tensor, ranges: tl.tensor, scale: tl.tensor, window: tl.tensor,
    CAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of one tile of keys and values in one key head. Scores are [keys, queries] here."""
    tile, key_head, local = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    start, count, first = _table_row(tiles, tile, 4)
    key_rows, is_key = (start + local) * (HEADS // GROUP) + key_head, local < count
    keys, values = load_rows(key, key_rows, is_key, KEY, KEY_PAD), load_rows(value, key_rows, is_key, VALUE, VALUE_PAD)
    key_sums, value_sums = tl.zeros([TILE, KEY_PAD], tl.float32), tl.zeros([TILE, VALUE_PAD], tl.float32)
    for index in range(first * GROUP, tl.load(tiles + tile * 4 + 3).to(tl.int32) * GROUP):
        query_start, query_count, shift = _table_row(ranges, index // GROUP, 3)
        for at in range(tl.maximum(-shift, 0), tl.minimum(window - shift + count - 1, query_count), TILE):
            rows = (query_start + at + local) * HEADS + key_head * GROUP + index % GROUP
            is_query, distance = at + local < query_count, (shift + at) + local[None, :] - local[:, None]
            queries = load_rows(query, rows, is_query, KEY, KEY_PAD)
            grads = load_rows(grad, rows, is_query, VALUE, VALUE_PAD)
            scores = capped(product(keys, tl.trans(queries)) * scale, CAP)
            is_seen = (distance >= 0) & (distance < window) & is_query[None, :] & is_key[:, None]
            log_sums, mean = tl.load(log_sum + rows, is_query, 0.0), tl.load(means + rows, is_query, 0.0)
            weights = tl.exp(tl.where(is_seen, scores - log_sums[None, :], -float("inf")))
            value_sums += product(weights, grads)
            for_weights = product(values, tl.trans(grads))
            key_sums += product(_for_scores(scores, weights, for_weights, mean[None, :], scale, CAP), queries)
    store_rows(for_key, key_rows, is_key, key_sums, KEY, KEY_PAD)
    store_rows(for_value, key_rows, is_key, value_sums, VALUE, VALUE_PAD)
