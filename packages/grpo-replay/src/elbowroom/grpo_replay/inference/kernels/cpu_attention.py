"""A decode step's attention on a CPU, straight from the pages of the KV cache.

A page of keys lies as [width, tokens], so one vector has the scores of many tokens. Rows that share a prefix go through
it together, a page at a time, so it is read from memory once.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from ...model.forward.attention import Scoring
from ...model.forward.blocks import NO_WINDOW
from ..capacity import PAGE
from ..decode_batch import DecodeBatch
from ..kv_cache import LayerShape, Pool
from . import simd
from .simd import FLOAT, LANES, VECTOR, add, fma, inlined, load, load_int, load_one, mul, splat, store, store_one

_INT = 8
_MOST_TOGETHER = 8  # This many rows read a prefix together, unless that would leave threads idle.
_STATE = 3 * VECTOR  # A query's running softmax has its sum of weights, its latest weights, and its largest score.


class _Call(NamedTuple):
    """The kernel's arguments. Tensors are addresses. `numbers` has a counter of tasks, the scale and the soft cap."""

    query: int
    key: int
    value: int
    output: int
    states: int
    numbers: int
    sinks: int
    keys: int
    values: int
    prefix_table: int
    suffix_table: int
    prefix_lengths: int
    lengths: int
    rows_before: int
    rows_from_here: int
    rows: int
    key_heads: int
    group: int
    key_width: int
    value_width: int
    itemsize: int
    pages: int
    prefix_pages: int
    suffix_pages: int
    window: int
    together: int


def suits(shape: LayerShape) -> bool:
    is_whole = shape.key_width % 4 == 0 and shape.value_width % LANES == 0
    return is_whole and shape.dtype in (torch.float32, torch.bfloat16) and shape.device.type == "cpu"


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, pool: Pool, batch: DecodeBatch) -> Tensor:
    """The `DecodeKernel` for layers that `suits` accepts. It does not take padding rows."""
    (rows, heads, key_width), (_, key_heads, value_width), threads = query.shape, value.shape, torch.get_num_threads()
    inputs = [tensor.float().contiguous() for tensor in (query, key, value)]
    output, states = inputs[0].new_empty(rows, heads, value_width), inputs[0].new_empty(rows, heads, _STATE // FLOAT)
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    numbers = (ctypes.c_float * 4)(0, 0, scoring.scale, scoring.soft_cap or 0)
    columns = batch.prefix_lengths, batch.lengths, batch.rows_before, batch.rows_from_here
    arguments = (ctypes.c_int64 * len(_Call._fields))(
        *[tensor.data_ptr() for tensor in (*inputs, output, states)],
        *(ctypes.addressof(numbers), 0 if sinks is None else sinks.data_ptr()),
        *[tensor.data_ptr() for tensor in (*pool, *batch.tables[scoring.window], *columns)],
        *(rows, key_heads, heads // key_heads, key_width, value_width, value.itemsize, pool.keys.shape[1]),
        *(batch.shape.prefix_pages, batch.shape.suffix_pages, scoring.window or NO_WINDOW),
        min(max(rows * key_heads // (6 * threads), 1), _MOST_TOGETHER),
    )
    simd.launcher(_attend)(threads, arguments)
    return output.to(value.dtype)


def _attend(first: int, end: int, a: Any) -> None:
    """Take tasks from the counter until none is left. A task is one key head of the rows that go together."""
    call = _Call(
        a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14], a[15], a[16],
        a[17], a[18], a[19], a[20], a[21], a[22], a[23], a[24], a[25],
    )  # fmt: skip
    while True:
        row, head = divmod(simd.fetch_add(call.numbers), call.key_heads)
        if row >= call.rows:
            return
        if load_int(call.rows_before + row * _INT) % call.together == 0:
            _attend_rows(call, row, row + min(load_int(call.rows_from_here + row * _INT), call.together), head)


@inlined
def _attend_rows(call: _Call, first_row: int, end_row: int, head: int) -> None:
    for row in range(first_row, end_row):
        _store_token(call, row, head)
        for query in _queries(call, row, head):
            # A sink is a first key, with a value of zero.
            sink = load_one(call.sinks + query % (call.key_heads * call.group) * FLOAT) if call.sinks else -1e30
            store(call.states + query * _STATE, splat(1 / LANES if call.sinks else 0.0))
            store_one(call.states + query * _STATE + 2 * VECTOR, sink)
            for at in range(0, call.value_width, LANES):
                store(call.output + (query * call.value_width + at) * FLOAT, splat(0.0))

    prefix_length = load_int(call.prefix_lengths + first_row * _INT)
    table = call.prefix_table + first_row * call.prefix_pages * _INT
    for start in range(max(prefix_length - call.window, 0) // LANES * LANES, prefix_length, LANES):
        for row in range(first_row, end_row):
            oldest = prefix_length + load_int(call.lengths + row * _INT) - call.window + 1
            _add_tokens(call, row, head, table, start, oldest, prefix_length, row == first_row)

    for row in range(first_row, end_row):
        length, table = load_int(call.lengths + row * _INT) + 1, call.suffix_table + row * call.suffix_pages * _INT
        for start in range(max(length - call.window, 0) // LANES * LANES, length, LANES):
            _add_tokens(call, row, head, table, start, length - call.window, length, True)
        for query in _queries(call, row, head):
            factor = splat(1 / simd.sum_of(load(call.states + query * _STATE)))
            for at in range(query * call.value_width, (query + 1) * call.value_width, LANES):
                store(call.output + at * FLOAT, mul(load(call.output + at * FLOAT), factor))


@inlined
def _queries(call: _Call, row: int, head: int) -> range:
    first = (row * call.key_heads + head) * call.group
    return range(first, first + call.group)


@inlined
def _addresses(call: _Call, head: int, table: int, token: int) -> tuple[int, int]:
    """Return where a token's key and value begin in the pool."""
    page = (head * call.pages + load_int(table + token // PAGE * _INT)) * PAGE
    key = call.keys + (page * call.key_width + token % PAGE) * call.itemsize
    return key, call.values + (page + token % PAGE) * call.value_width * call.itemsize


@inlined
def _store_token(call: _Call, row: int, head: int) -> None:
    table, index = call.suffix_table + row * call.suffix_pages * _INT, row * call.key_heads + head
    key, value = _addresses(call, head, table, load_int(call.lengths + row * _INT))
    _copy(call.key + index * call.key_width * FLOAT, call.key_width, key, PAGE * call.itemsize, call.itemsize)
    _copy(call.value + index * call.value_width * FLOAT, call.value_width, value, call.itemsize, call.itemsize)


@inlined
def _copy(source: int, count: int, target: int, stride: int, itemsize: int) -> None:
    for at in range(count):
        if itemsize == FLOAT:
            store_one(target + at * stride, load_one(source + at * FLOAT))
        else:
            simd.store_bfloat16(target + at * stride, load_one(source + at * FLOAT))


@register_jitable(error_model="numpy")
def _add_tokens(
    call: _Call, row: int, head: int, table: int, start: int, oldest: int, end: int, prefetches: bool
) -> None:
    """Add the vector of tokens at `start` to a row's running softmax, as far as they are within `oldest:end`."""
    low, high = max(oldest - start, 0), min(end - start, LANES)
    if low < high:
        keys, values = _addresses(call, head, table, start)
        later_keys, later_values = _addresses(call, head, table, min(start + PAGE, end - 1) // PAGE * PAGE)
        for at in range(0, PAGE * min(call.key_width, call.value_width) * call.itemsize if prefetches else 0, 64):
            simd.prefetch(later_keys + at)
            simd.prefetch(later_values + at)
        for query in _queries(call, row, head):
            # A literal size compiles one loop for each dtype.
            if call.itemsize == FLOAT:
                _add_to_query(call, query, keys, values, low, high, FLOAT)
            else:
                _add_to_query(call, query, keys, values, low, high, 2)


@inlined
def _cached(address: int, itemsize: int) -> Any:
    return load(address) if itemsize == FLOAT else simd.load_bfloat16(address)


@inlined
def _add_to_query(call: _Call, query: int, keys: int, values: int, low: int, high: int, itemsize: int) -> None:
    numbers, stride = call.query + query * call.key_width * FLOAT, PAGE * itemsize
    s0 = s1 = s2 = s3 = splat(0.0)  # With one sum, each addition would wait for the last.
    for at in range(0, call.key_width, 4):
        number, key = numbers + at * FLOAT, keys + at * stride
        s0 = fma(splat(load_one(number)), _cached(key, itemsize), s0)
        s1 = fma(splat(load_one(number + FLOAT)), _cached(key + stride, itemsize), s1)
        s2 = fma(splat(load_one(number + 2 * FLOAT)), _cached(key + 2 * stride, itemsize), s2)
        s3 = fma(splat(load_one(number + 3 * FLOAT)), _cached(key + 3 * stride, itemsize), s3)
    scores = mul(add(add(s0, s1), add(s2, s3)), splat(load_one(call.numbers + 2 * FLOAT)))
    cap = load_one(call.numbers + 3 * FLOAT)
    if cap > 0:  # This is cap * tanh(scores / cap).
        scores = add(splat(cap), simd.div(splat(-2 * cap), add(simd.exp(mul(scores, splat(2 / cap))), splat(1.0))))
    scores = simd.within(low, high, scores)

    state, output = call.states + query * _STATE, call.output + query * call.value_width * FLOAT
    earlier = load_one(state + 2 * VECTOR)
    largest = max(earlier, simd.max_of(scores))
    decay = simd.exp(splat(earlier - largest)) if largest > earlier else splat(1.0)
    weights = simd.exp(add(scores, splat(-largest)))
    store(state, fma(load(state), decay, weights))
    store(state + VECTOR, weights)
    store_one(state + 2 * VECTOR, largest)
    stride = call.value_width * itemsize
    in_fours = call.value_width // (4 * LANES) * 4 * LANES
    for at in range(0, in_fours, 4 * LANES):
        sums, step = output + at * FLOAT, LANES * itemsize
        s0, s1 = mul(load(sums), decay), mul(load(sums + VECTOR), decay)
        s2, s3 = mul(load(sums + 2 * VECTOR), decay), mul(load(sums + 3 * VECTOR), decay)
        for token in range(low, high):
            weight, value = splat(load_one(state + VECTOR + token * FLOAT)), values + token * stride + at * itemsize
            s0, s1 = fma(weight, _cached(value, itemsize), s0), fma(weight, _cached(value + step, itemsize), s1)
            s2 = fma(weight, _cached(value + 2 * step, itemsize), s2)
            s3 = fma(weight, _cached(value + 3 * step, itemsize), s3)
        store(sums, s0)
        store(sums + VECTOR, s1)
        store(sums + 2 * VECTOR, s2)
        store(sums + 3 * VECTOR, s3)
    for at in range(in_fours, call.value_width, LANES):
        s0 = mul(load(output + at * FLOAT), decay)
        for token in range(low, high):
            weight = splat(load_one(state + VECTOR + token * FLOAT))
            s0 = fma(weight, _cached(values + token * stride + at * itemsize, itemsize), s0)
        store(output + at * FLOAT, s0)
