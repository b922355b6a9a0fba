"""Sequence parallelism: each rank of a team takes an equal stretch of the packed row.

Only attention looks across tokens. There a rank gathers the keys and values, and does so again in backward, so that it
saves only its own. This needs no head count or length to divide evenly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...distributed.ranks import Ranks
from .attention import Scoring, causal_attention
from .packing import Layout, TokenGroup, packed_layout

_Run = tuple[slice, slice, slice]  # this rank's queries; in the whole row, the prompt that they see, and their own keys


@dataclass(frozen=True)
class SequenceShard:
    layout: Layout
    chosen: Tensor  # the completion tokens that are predicted here. Where there is none, token 0 stands in
    is_idle: bool
    tokens: int  # of all completions
    group: Any

    def joined(self, own: Tensor) -> Tensor:
        """A figure for each completion token, from every rank's. A stand-in keeps this rank's graph alive."""
        whole = own.new_zeros(self.tokens).index_put((self.chosen,), own * (not self.is_idle))
        others = whole.detach().clone()
        dist.all_reduce(others, group=self.group)
        # All ranks compute the same loss, so each takes the gradient of its own tokens alone.
        return others + (whole - whole.detach())


def shard_sequence(groups: Sequence[TokenGroup], ranks: Ranks, device: torch.device) -> SequenceShard:
    length = sum(len(prompt) + sum(len(each) - 1 for each in completions) for prompt, completions in groups)
    size = -(-length // ranks.sequence_parallel_size)
    groups = [*groups, ([0] * (size * ranks.sequence_parallel_size - length), [])]  # padding, as a prompt of its own
    whole, start = packed_layout(groups, device), size * ranks.sequence_parallel_rank
    inputs: dict[str, Any] = {
        name: whole.inputs[name][:, start : start + size] for name in ("input_ids", "position_ids")
    }
    inputs["elbowroom_attention"] = partial(_attention, _runs(groups, start, start + size), ranks)
    chosen = ((whole.sources >= start) & (whole.sources < start + size)).nonzero()[:, 0]
    is_idle = not len(chosen)
    chosen = chosen.new_zeros(1) if is_idle else chosen
    sources = chosen if is_idle else whole.sources[chosen] - start
    return SequenceShard(Layout(inputs, sources), chosen, is_idle, len(whole.sources), ranks.sequence_parallel_group)


def _runs(groups: Sequence[TokenGroup], start: int, end: int) -> list[_Run]:
    runs, at = [], 0
    for prompt, completions in groups:
        own_prompt = slice(at, at + len(prompt))
        for seen, length in [(slice(0, 0), len(prompt)), *((own_prompt, len(each) - 1) for each in completions)]:
            if (first := max(at, start)) < (last := min(at + length, end)):
                runs.append((slice(first - start, last - start), seen, slice(at, last)))
            at += length
    return runs


def _attention(runs: list[_Run], ranks: Ranks, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        row = _Gather.apply(torch.cat([key, value], -1), ranks)  # type: ignore[no-untyped-call]
        outputs = []
        for queries, prompt, own in runs:
            keys, values = torch.cat([row[:, :, prompt], row[:, :, own]], 2).split([key.shape[-1], value.shape[-1]], -1)
            outputs.append(causal_attention(query[:, :, queries], keys, values, scoring))
        return torch.cat(outputs, 1)

    if not torch.is_grad_enabled():
        return attend(query, key, value)
    output: Tensor = checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
    return output


class _Gather(torch.autograd.Function):
    """[1, heads, tokens, width], from this rank's tokens to the team's."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks, own = ranks, own.contiguous()
        parts = [torch.empty_like(own) for _ in range(ranks.sequence_parallel_size)]
        dist.all_gather(parts, own, ranks.sequence_parallel_group)
        return torch.cat(parts, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total, group=ctx.ranks.sequence_parallel_group)
        return total.chunk(ctx.ranks.sequence_parallel_size, 2)[ctx.ranks.sequence_parallel_rank].to(grad.dtype), None
