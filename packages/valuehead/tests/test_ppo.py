"""The PPO functions, against their definitions on plain numbers."""

import math
import random
import statistics

import pytest
import torch

from elbowroom.valuehead import clipped_policy_loss, clipped_value_loss, generalized_advantages, whiten


@pytest.mark.parametrize("seed", range(20))
def test_each_equals_its_definition_and_ignores_what_is_masked(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    mask = torch.rand(rng.randint(1, 4), rng.randint(2, 9)) < 0.6
    mask[0, :2] = True
    a, b, c = torch.randn(3, *mask.shape, dtype=torch.float64).masked_fill(~mask, math.nan)
    gamma, lam, clip = rng.random(), rng.random(), rng.random()

    advantages, returns = generalized_advantages(a, b, mask.long(), gamma=gamma, lam=lam)
    for row, real in enumerate(mask):
        rewards, values = a[row, real].tolist(), [*b[row, real].tolist(), 0]
        deltas = [reward + gamma * values[t + 1] - values[t] for t, reward in enumerate(rewards)]
        expected = [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]
        assert advantages[row, real].tolist() == pytest.approx(expected)
        assert (returns - advantages)[row, real].tolist() == pytest.approx(values[:-1])

    rows = list(zip(*(tensor[mask].tolist() for tensor in (a, b, c)), strict=True))
    mean, spread = statistics.mean(a[mask].tolist()), statistics.stdev(a[mask].tolist())
    assert whiten(a, mask)[mask].tolist() == pytest.approx([(x - mean) / spread for x, _, _ in rows], rel=1e-4)
    assert whiten(a, mask, shift_mean=False)[mask].mean().item() == pytest.approx(mean)
    assert not torch.stack([advantages, returns, whiten(a, mask)])[:, ~mask].any()

    def held(x, center):
        return min(max(x, center - clip), center + clip)

    for function, term in (
        (clipped_value_loss, lambda x, old, goal: max((x - goal) ** 2, (held(x, old) - goal) ** 2) / 2),
        (clipped_policy_loss, lambda x, old, gain: -min(math.exp(x - old) * gain, held(math.exp(x - old), 1) * gain)),
    ):
        loss = function(leaf := a.clone().requires_grad_(), b, c, mask, clip_range=clip)
        assert loss.item() == pytest.approx(statistics.mean(term(*row) for row in rows))
        slopes = [(term(x + 1e-6, *rest) - term(x - 1e-6, *rest)) / 2e-6 / len(rows) for x, *rest in rows]
        (grad,) = torch.autograd.grad(loss, leaf)
        assert grad[mask].tolist() == pytest.approx(slopes, abs=1e-6)
        assert not grad[~mask].any()


def test_edges():
    ones, nothing = torch.ones(2, 4), torch.zeros(2, 4)
    assert not whiten(ones * 0.7).any()
    assert not whiten(torch.ones(1, 1)).any()
    assert clipped_value_loss(ones, ones, nothing, nothing) == clipped_policy_loss(ones, nothing, ones, nothing) == 0
    assert clipped_policy_loss(ones * 200, nothing, ones, ones) == pytest.approx(-1.2)
    with pytest.raises(ValueError, match=r"`rewards` has the shape \[2\], and `mask` has \[2, 4\]"):
        generalized_advantages(torch.ones(2), ones, ones)
