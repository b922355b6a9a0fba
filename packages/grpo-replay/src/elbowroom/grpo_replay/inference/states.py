"""The states of recurrent and convolutional layers, with one slot for each span in the KV cache.

A model keeps them in a transformers cache. For each forward pass it gets one that holds its rows' states.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import DynamicCache

_STATES = ("conv_states", "recurrent_states")


class StateCache(DynamicCache):
    """A transformers cache that keeps recurrent states, and leaves keys and values to our attention."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def states_in(cache: Any) -> list[Tensor]:
    """Return a cache's recurrent and convolutional states. Their first dimension is the row."""
    return [holder[name] for holder, name in _places(cache)]


def _places(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield the dict and the key of each state. Newer versions of transformers give a layer several of each type."""
    for layer in cache.layers:
        for name in _STATES:
            if isinstance(state := vars(layer).get(name), Tensor):
                yield vars(layer), name
            elif isinstance(state, dict):
                yield from ((state, index) for index in state if isinstance(state[index], Tensor))


class StateSlots:
    """Holds `slots` states and slot 0. `example` is a `StateCache` after a forward pass of one row."""

    def __init__(self, example: StateCache, slots: int) -> None:
        self._example = example
        self._pools = [state.new_zeros(slots + 1, *state.shape[1:]) for state in states_in(example)]

    def read(self, slots: Tensor) -> StateCache:
        """Return a cache with a copy of these slots' states, one in each row."""
        cache = copy.copy(self._example)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for layer in cache.layers:
            vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
        for (holder, name), pool in zip(list(_places(cache)), self._pools, strict=True):
            holder[name] = pool.index_select(0, slots.to(pool.device))
        return cache

    def write(self, slots: Tensor, cache: StateCache) -> None:
        """Store each row of a cache in its slot. Only slot 0 may be named twice."""
        for state, pool in zip(states_in(cache), self._pools, strict=True):
            pool.index_copy_(0, slots.to(pool.device), state.to(pool.dtype))

    def fork(self, source: int | None, target: int) -> None:
        """Copy one slot to another. With no `source`, the target gets the state from before any token."""
        for pool in self._pools:
            if source is None:
                pool[target].zero_()
            else:
                pool[target].copy_(pool[source])
