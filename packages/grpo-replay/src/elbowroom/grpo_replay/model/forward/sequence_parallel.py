"""Sequence parallelism: each rank of a sequence-parallel group takes an equal shard of the packed row.

Only attention looks across tokens. There a rank gathers the keys and values, and does so again in backward, so that it
saves only its own. This needs no head count or length to divide evenly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...distributed.ranks import Ranks
from .attention import Attention, Scoring
from .block_attention import BlockAttention
from .blocks import Block, TokenGroup, group_blocks
from .packing import Layout, packed_layout


@dataclass(frozen=True)
class SequenceShard:
    """This rank's part of a packed row.

    Attributes:
        chosen: The indices of the completion tokens that this rank predicts.
        is_idle: Whether it predicts none. Then token 0 stands in, to keep this rank's graph alive.
        tokens: The number of completion tokens over all ranks.
        group: The sequence-parallel process group.
    """

    layout: Layout
    chosen: Tensor
    is_idle: bool
    tokens: int
    group: Any

    def joined(self, local: Tensor) -> Tensor:
        """Join every rank's values for its `chosen` tokens into one tensor of [tokens]."""
        scattered = local.new_zeros(self.tokens).index_put((self.chosen,), local * (not self.is_idle))
        total = scattered.detach().clone()
        dist.all_reduce(total, group=self.group)
        # All ranks compute the same loss, so each takes the gradient of its own tokens alone.
        return total + (scattered - scattered.detach())


def shard_sequence(groups: Sequence[TokenGroup], ranks: Ranks, device: torch.device) -> SequenceShard:
    """Pack the groups into one row, pad it to equal shards, and return this rank's."""
    length = sum(len(prompt) + sum(len(ids) - 1 for ids in completions) for prompt, completions in groups)
    size = -(-length // ranks.sequence_parallel_size)
    # The padding is a prompt of its own.
    groups = [*groups, ([0] * (size * ranks.sequence_parallel_size - length), [])]
    full, start = packed_layout(groups, device), size * ranks.sequence_parallel_rank
    inputs = {name: full.inputs[name][:, start : start + size] for name in ("input_ids", "position_ids")}
    inputs["elbowroom_attention"] = partial(
        _attention, BlockAttention(_shard_blocks(groups, start, start + size)), ranks
    )
    chosen = ((full.sources >= start) & (full.sources < start + size)).nonzero()[:, 0]
    is_idle = not len(chosen)
    chosen = chosen.new_zeros(1) if is_idle else chosen
    sources = chosen if is_idle else full.sources[chosen] - start
    return SequenceShard(Layout(inputs, sources), chosen, is_idle, len(full.sources), ranks.sequence_parallel_group)


def _shard_blocks(groups: Sequence[TokenGroup], start: int, end: int) -> Iterator[Block]:
    """Yield the blocks of the queries between `start` and `end` of the packed row. Keys keep their places in it."""
    for queries, keys, shift in group_blocks(groups):
        if (first := max(queries.start, start)) < (last := min(queries.stop, end)):
            yield Block(range(first - start, last - start), keys, shift + first - queries.start)


def _attention(
    attention: Attention, ranks: Ranks, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
) -> Tensor:
    """Attend from this rank's queries to the keys of all ranks. Backward gathers those again."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        row = _Gather.apply(torch.cat([key, value], -1), ranks)  # type: ignore[no-untyped-call]
        keys, values = row.split([key.shape[-1], value.shape[-1]], -1)
        return attention(query, keys, values, scoring)

    if not torch.is_grad_enabled():
        return attend(query, key, value)
    output: Tensor = checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
    return output


class _Gather(torch.autograd.Function):
    """Gathers [1, heads, tokens, width] along the tokens, over the sequence-parallel group."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks, local = ranks, local.contiguous()
        parts = [torch.empty_like(local) for _ in range(ranks.sequence_parallel_size)]
        dist.all_gather(parts, local, ranks.sequence_parallel_group)
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total, group=ctx.ranks.sequence_parallel_group)
        return total.chunk(ctx.ranks.sequence_parallel_size, 2)[ctx.ranks.sequence_parallel_rank].to(grad.dtype), None
