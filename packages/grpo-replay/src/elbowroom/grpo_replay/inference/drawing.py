"""Turning a random number and the weights of the vocabulary into a token. On a GPU the host never waits for it."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP = 128
_MIXERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64  # These are SplitMix64's multipliers, as int64.


def noise_salts(vocabulary: int) -> list[int]:
    """Return a constant for each token of a group, and then for each group."""
    rng = random.Random(0)
    return [rng.getrandbits(63) for _ in range(_GROUP + -(-vocabulary // _GROUP))]


def log_uniforms_of(uniforms: Tensor, salts: Tensor) -> Tensor:
    """Hash each row's number with each salt, and return the logarithms of uniform numbers, [rows, salts]."""
    bits = (uniforms.view(torch.int64)[:, None] ^ salts).mul_(_MIXERS[0])
    bits = bits.bitwise_xor_(bits >> 32).mul_(_MIXERS[1])
    return bits.double().mul_(2.0**-64).add_(0.5).log_()


def gumbel_max(weights: Tensor, log_uniforms: Tensor) -> Tensor:
    """Draw a token in proportion to each row's weights, [rows, 1].

    It draws a group of tokens and then one of those, as noise for a whole vocabulary is slow. With the same noise, a
    draft of nearly the same weights draws the same token: 98% of the time at 8 bits, against 89% by the inverse CDF.
    """
    groups, vocabulary = _in_groups(weights), weights.shape[1]
    # The least weight / log(u) is the greatest log(weight) - log(-log(u)), which is Gumbel's.
    group = (groups.sum(-1) / log_uniforms[:, _GROUP:]).argmin(-1, True)
    members = groups.gather(1, group[..., None].expand(-1, -1, _GROUP))[:, 0]
    tokens = (members / log_uniforms[:, :_GROUP]).argmin(-1, True).add_(group, alpha=_GROUP)
    return tokens.clamp_(max=vocabulary - 1)  # The clamp matters only where the logits hold a NaN.


def at_quantile(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return the token at which each row's running sum passes its share `uniforms` of the total, [rows, 1].

    It finds a group of tokens first, and then the token, as a running sum over a whole vocabulary is slow.
    """
    groups, vocabulary = _in_groups(weights), weights.shape[1]
    group, share = _search(groups.sum(-1), uniforms[:, None])
    within, _ = _search(groups.gather(1, group[..., None].expand(-1, -1, _GROUP))[:, 0], share)
    return (group * _GROUP + within).clamp_(max=vocabulary - 1)  # The clamp matters only where the logits hold a NaN.


def _search(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column in which a row's running sum passes `share` of its total, and the share of that column."""
    # In float32, a running sum near 1 could not tell tokens under 1e-7 from impossible ones.
    ends = weights.cumsum(-1, dtype=torch.float64)
    target = share * ends[:, -1:]
    column = torch.searchsorted(ends, target, right=True).clamp_(max=ends.shape[1] - 1)
    return column, (1 - (ends.gather(1, column) - target) / weights.gather(1, column)).clamp_(0, 1 - 1e-12)


def _in_groups(weights: Tensor) -> Tensor:
    """View [rows, vocabulary] as [rows, groups, tokens of a group]. The last group is padded with zeros."""
    rows, vocabulary = weights.shape
    return (F.pad(weights, (0, -vocabulary % _GROUP)) if vocabulary % _GROUP else weights).view(rows, -1, _GROUP)
