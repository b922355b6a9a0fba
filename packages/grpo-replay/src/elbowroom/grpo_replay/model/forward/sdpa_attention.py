"""Block attention through PyTorch's fused kernels, for a GPU that our Triton kernels do not run on."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..private_api import lower_right_causal_bias
from .attention import Scoring
from .attention_kernels import expand_grouped_heads
from .blocks import Block


def suits_sdpa(blocks: Sequence[Block], scoring: Scoring) -> bool:
    """Tell whether a layer's attention is plainly causal over these blocks."""
    is_within = scoring.window is None or all(block.shift + len(block.queries) <= scoring.window for block in blocks)
    is_causal = not any(block.is_two_way for block in blocks)
    return is_within and is_causal and scoring.soft_cap is None and scoring.sinks is None


def sdpa_attention(blocks: Sequence[Block], query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Compute an `Attention` with one call for each sequence, on a copy of all the keys that it sees."""
    seen: dict[range, list[range]] = {}
    for queries, keys, shift in sorted(blocks, key=lambda block: (block.queries.start, -block.shift)):
        seen.setdefault(queries, []).append(keys[: shift + len(queries)])
    outputs = []
    for sequence, ranges in zip(query.split([len(queries) for queries in seen], 2), seen.values(), strict=True):
        attend = partial(_attend, ranges, scoring)
        if ranges[1:] and torch.is_grad_enabled():  # Backward would keep a copy of the prompt for each completion.
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
        outputs.append(attend(sequence, key, value).transpose(1, 2))
    return torch.cat(outputs, 1)


def _attend(ranges: Sequence[range], scoring: Scoring, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (torch.cat([tensor[:, :, keys.start : keys.stop] for keys in ranges], 2) for tensor in (key, value))
    key, value = expand_grouped_heads(query, key, value)
    bias = None if query.shape[2] == key.shape[2] else lower_right_causal_bias(query.shape[2], key.shape[2])
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        bias,
        scoring.dropout,
        bias is None,
        scale=scoring.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
