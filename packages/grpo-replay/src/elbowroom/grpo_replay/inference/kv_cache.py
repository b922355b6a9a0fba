"""Attention for decoding, with each prompt's keys and values stored and read once for all of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..model.forward.attention import Attention, Scoring

GROWTH = 64  # tokens of room added to the rows' cache at a time


@dataclass
class _Layer:
    prompt_keys: Tensor  # [prompts, key heads, longest prompt, width]
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, room, width]
    values: Tensor


class PromptCache:
    """Row `r` starts as a completion of prompt `r // count`. Layers are told apart by the order of calls."""

    def __init__(self, prompt_lengths: Sequence[int], count: int, device: torch.device) -> None:
        self._prompt_lengths = list(prompt_lengths)
        self._count = count
        self._layers: list[_Layer] = []
        self._next_layer = 0
        self._length = 0  # tokens of each row, with the one being decoded
        self._slots: Tensor | None = None  # where each row started; None while none has left
        self._padding = None  # [prompts, 1, 1, longest prompt]
        if len(set(prompt_lengths)) > 1:
            lengths = torch.tensor(prompt_lengths, device=device)
            self._padding = torch.arange(max(prompt_lengths), device=device) >= lengths.view(-1, 1, 1, 1)

    def filling(self, attention: Attention) -> Attention:
        """`attention` over the prompts in one row, which leaves their keys and values here."""

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            rows = len(self._prompt_lengths) * self._count
            empty = [tensor.new_empty(rows, tensor.shape[1], 0, tensor.shape[3]) for tensor in (key, value)]
            self._layers.append(_Layer(self._by_prompt(key), self._by_prompt(value), *empty))
            return attention(query, key, value, scoring)

        return attend

    def next_token(self) -> Attention:
        """The attention for one forward pass with one token in each row."""
        self._length += 1
        self._next_layer = 0
        return self._attend

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. Only those whose place changes are copied."""
        self._slots = rows if self._slots is None else self._slots[rows]
        (places,) = (rows != torch.arange(len(rows), device=rows.device)).nonzero(as_tuple=True)
        movers = rows[places]
        for layer in self._layers:
            for tensor in (layer.keys, layer.values):
                tensor[places.to(tensor.device)] = tensor[movers.to(tensor.device)]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]

    def _by_prompt(self, packed: Tensor) -> Tensor:
        prompts = packed[0].transpose(0, 1).split(self._prompt_lengths)
        return pad_sequence(list(prompts), batch_first=True).transpose(1, 2).contiguous()

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        layer.keys, layer.values = self._appended(layer.keys, key), self._appended(layer.values, value)
        rows, heads = query.shape[:2]
        # [rows, key heads, query heads of each, width]
        query = query.reshape(rows, key.shape[1], -1, query.shape[3])

        on_prompt = _scores(self._group(query), layer.prompt_keys)
        on_own = _scores(query, layer.keys[:, :, : self._length])
        on_prompt, on_own = (scoring.capped(scores.mul_(scoring.scale)) for scores in (on_prompt, on_own))
        if self._padding is not None:
            on_prompt.masked_fill_(self._padding.to(query.device), -torch.inf)
        weights = torch.cat([self._ungroup(on_prompt), on_own], -1).softmax(-1).to(value.dtype)

        output = self._ungroup(self._group(weights[..., : -self._length]) @ layer.prompt_values)
        output = output + weights[..., -self._length :] @ layer.values[:, :, : self._length]
        return output.reshape(rows, 1, heads, -1)

    def _appended(self, stored: Tensor, new: Tensor) -> Tensor:
        if stored.shape[2] < self._length:
            stored = torch.cat([stored, new.new_empty(*new.shape[:2], GROWTH, new.shape[3])], 2)
        stored[:, :, self._length - 1 : self._length] = new
        return stored

    def _group(self, by_row: Tensor) -> Tensor:
        """[rows, key heads, n, width] to [prompts, key heads, count * n, width]: zeros for rows that left."""
        if self._slots is not None:
            blank = by_row.new_zeros(len(self._prompt_lengths) * self._count, *by_row.shape[1:])
            by_row = blank.index_put_((self._slots.to(by_row.device),), by_row)
        return torch.unflatten(by_row, 0, (-1, self._count)).transpose(1, 2).flatten(2, 3)

    def _ungroup(self, by_prompt: Tensor) -> Tensor:
        by_row = torch.unflatten(by_prompt, 2, (self._count, -1)).transpose(1, 2).flatten(0, 1)
        return by_row if self._slots is None else by_row[self._slots.to(by_row.device)]


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """`query @ keys.mT`, summed and returned in float32 as fused attention does: some models' reach 1e4."""
    if query.dtype.itemsize >= 4 and not torch.is_autocast_enabled(query.device.type):
        return query @ keys.mT
    with torch.autocast(query.device.type, enabled=False):
        if not query.is_cuda or query.dtype.itemsize >= 4:
            return query.float() @ keys.mT.float()
        scores = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return torch.unflatten(scores, 0, query.shape[:2])
