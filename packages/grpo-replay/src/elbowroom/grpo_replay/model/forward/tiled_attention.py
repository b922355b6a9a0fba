"""Block attention in PyTorch. Blocks are cut into tiles, whose results are joined by their log-sum-exp."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..private_api import cpu_flash_attention, cpu_flash_attention_backward
from .attention import Scoring
from .blocks import NO_WINDOW, Block

TILE = 256  # A tile has this many queries. The CPU's fused kernel skips masked keys only in steps of 512.
_HIDDEN = -1e30  # A tile may hide all its keys from a query. With -inf, that would give NaN.


class _Tile(NamedTuple):
    """A part of a `Block`. `shift` is None if all its queries see all its keys."""

    queries: slice
    keys: slice
    shift: int | None
    is_first: bool  # In this tile the queries see themselves. It comes before their other tiles.


class TiledAttention:
    """Computes tiles with the CPU's fused kernel, or from their scores where that kernel does not apply.

    Inputs are [tokens, heads, width].
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._tiles: dict[tuple[int, bool], list[_Tile]] = {}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, seed: int) -> tuple[Tensor, Tensor]:
        kernel, dtype = _kernel(query, scoring, seed), torch.promote_types(query.dtype, torch.float32)
        output = query.new_empty(*query.shape[:2], value.shape[2], dtype=dtype)
        log_sum = query.new_empty(query.shape[:2], dtype=dtype)
        for tile in self._tiles_for(scoring, kernel):
            part, part_sum = kernel.forward(query[tile.queries], key[tile.keys], value[tile.keys], tile.shift)
            if tile.is_first:
                output[tile.queries], log_sum[tile.queries] = part, part_sum
            else:
                so_far = log_sum[tile.queries]
                output[tile.queries].lerp_(part.to(dtype), (part_sum - so_far).sigmoid_()[..., None])
                torch.logaddexp(so_far, part_sum, out=so_far)
        return output, log_sum

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor, *rest: Any
    ) -> list[Tensor]:
        """Given the output and log-sum-exp over all keys, each tile's gradients are its exact share of the sum."""
        kernel = _kernel(query, *rest)
        totals = [torch.zeros_like(tensor, dtype=log_sum.dtype) for tensor in (query, key, value)]
        for queries, keys, shift, _ in self._tiles_for(kernel.scoring, kernel):
            saved = grad[queries], query[queries], key[keys], value[keys], output[queries], log_sum[queries]
            for total, where, part in zip(totals, (queries, keys, keys), kernel.backward(*saved, shift), strict=True):
                total[where].add_(part)
        return totals

    def _tiles_for(self, scoring: Scoring, kernel: "_ScoresKernel") -> list[_Tile]:
        key = scoring.window or NO_WINDOW, isinstance(kernel, _FusedKernel)
        if key not in self._tiles:
            tiles = [tile for block in self._blocks for tile in _cut(block, *key)]
            self._tiles[key] = sorted(_joined(tiles) if key[1] else tiles, key=lambda tile: not tile.is_first)
        return self._tiles[key]


def _cut(block: Block, window: int, is_fused: bool) -> Iterator[_Tile]:
    """Yield a block's tiles. For each run of queries, the keys that any of them sees fall into three parts:

    low ....... inside ....... diagonal ....... high
      the window     all queries     the queries'
      hides some     see these       own tokens
    """
    for first in range(0, len(block.queries), TILE):
        queries = block.queries[first : first + TILE]
        nearest = block.shift + first  # This is the first query's own place among the keys.
        low, high = max(nearest - window + 1, 0), min(nearest + len(queries), len(block.keys))
        diagonal = min(max(nearest, low), high)
        inside = min(max(nearest + len(queries) - window, low), diagonal)
        middle = [inside] if is_fused else range(inside, diagonal, TILE)
        for start, end in pairwise([low, *middle, diagonal, high] if low < high else []):
            if keys := block.keys[start:end]:
                shift = None if inside <= start < diagonal else nearest - start
                is_first = start == 0 if block.is_two_way else shift == 0
                yield _Tile(slice(queries.start, queries.stop), slice(keys.start, keys.stop), shift, is_first)


def _joined(tiles: list[_Tile]) -> list[_Tile]:
    """Join unmasked tiles that have the same keys, so that a group's completions read their prompt together."""
    result: list[_Tile] = []
    latest: dict[tuple[int, int], int] = {}
    for tile in tiles:
        keys = tile.keys.start, tile.keys.stop
        can_join = tile.shift is None and not tile.is_first
        if can_join and keys in latest and (last := result[latest[keys]]).queries.stop == tile.queries.start:
            result[latest[keys]] = last._replace(queries=slice(last.queries.start, tile.queries.stop))
            continue
        if can_join:
            latest[keys] = len(result)
        result.append(tile)
    return result


def _kernel(query: Tensor, scoring: Scoring, seed: int) -> "_ScoresKernel":
    can_fuse = query.is_cpu and scoring.soft_cap is None and not scoring.dropout
    return (_FusedKernel if can_fuse else _ScoresKernel)(scoring, query.device, seed)


class _ScoresKernel:
    """Attention within one tile, from its scores. Those are [key heads, query heads of each, queries, keys]."""

    def __init__(self, scoring: Scoring, device: torch.device, seed: int) -> None:
        self.scoring, self._device = scoring, device
        self._rng = torch.Generator(device).manual_seed(seed) if scoring.dropout else None

    def forward(self, query: Tensor, key: Tensor, value: Tensor, shift: int | None) -> tuple[Tensor, Tensor]:
        query, key, value = (_grouped(tensor, key.shape[1]) for tensor in (query, key, value))
        scores = self._masked(self.scoring.capped(query @ key.mT * self.scoring.scale), shift)
        log_sum = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(log_sum).exp_()
        return _by_token(weights.mul_(self._kept(weights)) @ value), _by_token(log_sum)[..., 0]

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum: Tensor,
        shift: int | None,
    ) -> Sequence[Tensor]:
        saved, scoring = (grad, query, key, value, output, log_sum[..., None]), self.scoring
        grad, query, key, value, output, log_sum = (_grouped(tensor, key.shape[1]) for tensor in saved)
        scores = scoring.capped(query @ key.mT * scoring.scale)
        slope = scoring.scale * (1 if scoring.soft_cap is None else 1 - (scores / scoring.soft_cap) ** 2)
        weights = self._masked(scores, shift).sub_(log_sum).exp_()
        kept = self._kept(weights)
        for_scores = (grad @ value.mT).mul_(kept).sub_((grad * output).sum(-1, keepdim=True)).mul_(weights).mul_(slope)
        for_key, for_value = ((a.mT @ b).sum(1, True) for a, b in ((for_scores, query), (weights.mul_(kept), grad)))
        return _by_token(for_scores @ key), _by_token(for_key), _by_token(for_value)

    def _masked(self, scores: Tensor, shift: int | None) -> Tensor:
        if shift is None:
            return scores
        return scores.masked_fill_(self._hidden(scores.shape[-2], scores.shape[-1], shift), _HIDDEN)

    def _hidden(self, queries: int, keys: int, shift: int) -> Tensor:
        distance = torch.arange(shift, shift + queries, device=self._device)[:, None]
        distance = distance - torch.arange(keys, device=self._device)
        return (distance < 0) | (distance >= (self.scoring.window or NO_WINDOW))

    def _kept(self, weights: Tensor) -> Tensor | float:
        """Return dropout's factor for each weight."""
        if self._rng is None:
            return 1.0
        share = 1 - self.scoring.dropout
        return torch.empty_like(weights).bernoulli_(share, generator=self._rng).div_(share or 1)


class _FusedKernel(_ScoresKernel):
    """The same through the CPU's flash attention, which takes only one width."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, shift: int | None) -> tuple[Tensor, Tensor]:
        output, log_sum = cpu_flash_attention(*_by_head(query, key, value), **self._options(query, key, shift))
        return output[0, :, :, : value.shape[2]].transpose(0, 1), log_sum[0].T

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_sum: Tensor,
        shift: int | None,
    ) -> Sequence[Tensor]:
        saved = *_by_head(grad, query, key, value, output), log_sum.T[None]
        grads = cpu_flash_attention_backward(*saved, **self._options(query, key, shift))
        pairs = zip(grads, (query, key, value), strict=True)
        return [part[0, :, :, : tensor.shape[2]].transpose(0, 1) for part, tensor in pairs]

    def _options(self, query: Tensor, key: Tensor, shift: int | None) -> dict[str, Any]:
        mask, is_causal = None, shift == 0 and len(query) <= (self.scoring.window or NO_WINDOW)
        if shift is not None and not is_causal:
            hidden = self._hidden(len(query), len(key), shift)
            mask = query.new_zeros(hidden.shape).masked_fill_(hidden, max(_HIDDEN, torch.finfo(query.dtype).min))
        return {"dropout_p": 0.0, "is_causal": is_causal, "attn_mask": mask, "scale": self.scoring.scale}


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """View [tokens, heads, width] as [1, heads, tokens, width], and pad all to one width."""
    width = max(tensor.shape[2] for tensor in tensors)
    padded = (tensor if tensor.shape[2] == width else F.pad(tensor, (0, width - tensor.shape[2])) for tensor in tensors)
    return [tensor.transpose(0, 1)[None] for tensor in padded]


def _grouped(tensor: Tensor, key_heads: int) -> Tensor:
    """Turn [tokens, heads, width] into [key heads, heads of each, tokens, width], in at least float32."""
    by_head = torch.unflatten(tensor.transpose(0, 1), 0, (key_heads, -1))
    return by_head.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)
