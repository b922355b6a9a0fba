import math
import random
import statistics

import pytest
import torch

from elbowroom.grpo_replay import compute_advantages

SCALINGS = ["group", "batch", "none"]


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("reward", [0.7, 0.1, 0.0, -1e9 / 3])
def test_equal_rewards_have_advantages_of_exactly_zero(reward, scaling, aggregation):
    rewards = [reward] * 7 + [0, 1, 2, 3, 4, 5, 6]
    advantages = compute_advantages(rewards, 7, scale_rewards=scaling, multi_objective_aggregation=aggregation)
    assert advantages[:7].tolist() == [0] * 7
    assert advantages[7] < 0


def test_sums_that_differ_by_rounding_are_equal():
    assert compute_advantages([[0.1, 0.2], [0.3, 0.0]], 2).tolist() == [0, 0]


def test_none_is_left_out_and_not_punished():
    assert compute_advantages([1, 1, None, 1], 4).tolist() == [0, 0, 0, 0]
    assert compute_advantages([1, 0, None, 2], 4, scale_rewards=False).tolist() == [0, -1, 0, 1]
    assert compute_advantages([None, None, 5, None], 2).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("seed", range(30))
def test_random_tables_match_plain_python(seed):
    rng = random.Random(seed)
    groups, size, functions = rng.randint(1, 4), rng.randint(2, 6), rng.randint(1, 3)
    scaling = rng.choice(SCALINGS)
    weights = [rng.uniform(-1, 2) for _ in range(functions)]
    table = [[rng.choice([None, rng.gauss(0, 3), 1.0]) for _ in weights] for _ in range(groups * size)]

    totals = []
    for row in table:
        terms = [weight * value for weight, value in zip(weights, row, strict=True) if value is not None]
        totals.append(sum(terms) if terms else None)
    expected = []
    for index, total in enumerate(totals):
        group = [t for t in totals[index - index % size :][:size] if t is not None]
        among = group if scaling == "group" else [t for t in totals if t is not None]
        if total is None or len(group) < 2:
            expected.append(0)
        else:
            divisor = 1 if scaling == "none" else statistics.stdev(among) + 1e-4
            expected.append((total - statistics.mean(group)) / divisor)

    as_tensor = torch.tensor([[math.nan if v is None else v for v in row] for row in table], dtype=torch.float64)
    for rewards in (table, as_tensor, as_tensor.t().contiguous().t()):
        advantages = compute_advantages(rewards, size, reward_weights=weights, scale_rewards=scaling)
        assert advantages.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        ([1, 2, 3], {}, "3 rewards do not make groups"),
        ([], {}, "Rewards must be"),
        ([1, math.inf], {}, "infinite"),
        ([1, 2], {"reward_weights": [1, 2]}, "2 `reward_weights` were given for 1"),
        ([1, 2], {"scale_rewards": "prompt"}, "`scale_rewards` must be"),
        ([1, 2], {"multi_objective_aggregation": "sum"}, "`multi_objective_aggregation` must be"),
    ],
)
def test_bad_input_is_named(rewards, options, message):
    with pytest.raises(ValueError, match=message):
        compute_advantages(rewards, 2, **options)
