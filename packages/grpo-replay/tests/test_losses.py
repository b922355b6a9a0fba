import math

import pytest
import torch

from elbowroom.grpo_replay import GRPOConfig, kl_divergence, policy_loss
from elbowroom.grpo_replay.config.grpo_config import LOSS_TYPES


def batch(seed):
    torch.manual_seed(seed)
    logps = -torch.rand(8, 5) * 3
    mask = torch.arange(5) < torch.tensor([5, 1, 0, 3, 2, 5, 0, 4])[:, None]
    return logps.requires_grad_(), logps.detach() + torch.randn(8, 5) / 2, torch.randn(8), mask, -torch.rand(8, 5)


def test_clipping_by_hand():
    ratios = torch.tensor([[0.5], [1.5], [0.5], [1.5]])
    advantages = torch.tensor([1.0, 1.0, -1.0, -1.0])
    config = GRPOConfig(epsilon=0.2, epsilon_high=0.3)
    result = policy_loss(ratios.log(), torch.zeros(4, 1), advantages, torch.ones(4, 1), config)
    assert result.loss.item() == pytest.approx(-(0.5 + 1.3 - 0.8 - 1.5) / 4)
    assert result.clipped_low.flatten().tolist() == [False, False, True, False]
    assert result.clipped_high.flatten().tolist() == [False, True, False, False]


def test_kl_averages_to_the_true_divergence():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    estimate = (policy * kl_divergence(policy.log(), reference.log())).sum()
    assert estimate.item() == pytest.approx((policy * (policy / reference).log()).sum().item())


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize("pieces", [2, 4, 8])
def test_pieces_add_up_to_the_whole(loss_type, level, pieces):
    config = GRPOConfig(loss_type=loss_type, importance_sampling_level=level, beta=0.1)
    logps, *rest, ref_logps = batch(pieces)
    whole = policy_loss(logps, *rest, config, ref_logps=ref_logps).loss
    counts = {"step_completions": 8, "step_tokens": int(rest[2].sum())}
    parts = zip(*(tensor.chunk(pieces) for tensor in (logps, *rest, ref_logps)), strict=True)
    total = sum(policy_loss(*part, config, ref_logps=ref, **counts).loss for *part, ref in parts)
    torch.testing.assert_close(total, whole)
    torch.testing.assert_close(torch.autograd.grad(total, logps), torch.autograd.grad(whole, logps))


@pytest.mark.parametrize("junk", [math.nan, -math.inf, 1e4])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_values_outside_the_mask_do_not_count(loss_type, junk):
    config = GRPOConfig(loss_type=loss_type, beta=0.1)
    logps, old, advantages, mask, ref = batch(0)
    clean = policy_loss(logps, old, advantages, mask, config, ref_logps=ref).loss
    spoiled = [tensor.masked_fill(~mask, junk) for tensor in (logps, old, ref)]
    loss = policy_loss(*spoiled[:2], advantages, mask, config, ref_logps=spoiled[2]).loss
    assert loss == clean
    assert torch.equal(*(torch.autograd.grad(value, logps)[0] for value in (loss, clean)))


def test_shapes_that_would_broadcast_are_refused():
    logps, old, advantages, mask, _ = batch(0)
    with pytest.raises(ValueError, match="`advantages`"):
        policy_loss(logps, old, advantages[:, None], mask, GRPOConfig())
    with pytest.raises(ValueError, match="`old_logps`"):
        policy_loss(logps, old[:, :1], advantages, mask, GRPOConfig())
    with pytest.raises(ValueError, match="needs `ref_logps`"):
        policy_loss(logps, old, advantages, mask, GRPOConfig(beta=0.1))


@pytest.mark.parametrize(
    ("options", "log_ratios", "slope"),
    [
        ({}, [3.0, 3.0], 2.0),
        ({"importance_sampling_level": "sequence"}, [2.0, -2.0], 1.0),
        ({"importance_sampling_level": "sequence"}, [6.0, -2.0], 2.0),
        ({"loss_type": "sapo"}, [3.0, 3.0], 0.0),
        ({"delta": 4.0}, [3.0, 3.0], 0.0),
    ],
)
def test_a_replayed_ratio_is_cut_off_only_where_nothing_else_bounds_it(options, log_ratios, slope):
    logps = torch.tensor([log_ratios], requires_grad=True)
    operands = torch.zeros(1, 2), torch.tensor([-1.0]), torch.ones(1, 2)
    policy_loss(logps, *operands, GRPOConfig(**options), replayed=torch.tensor([True])).loss.backward()
    assert logps.grad.sum().item() == pytest.approx(slope, abs=1e-5)
