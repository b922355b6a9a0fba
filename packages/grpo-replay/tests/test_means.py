"""A reported mean does not depend on how rows were batched."""

import statistics

import pytest

ROWS = [{"prompt": f"{n}+1=", "level": level} for n, level in enumerate([None, 1, None, None, 5, 7, 2, None])]


class Patchy:
    def __init__(self):
        self.given = []

    def __call__(self, level, completion_ids):
        rewards = [None if own is None else own + len(ids) for own, ids in zip(level, completion_ids, strict=True)]
        self.given += [each for each in rewards if each is not None]
        return rewards


def test_evaluation_gives_the_same_means_with_any_batch_size(make_trainer):
    reward, results = Patchy(), []
    for size in (32, 4, 12):
        metrics = make_trainer(reward=reward, rows=ROWS, per_device_eval_batch_size=size, beta=0.1).evaluate(ROWS[:7])
        results.append({name: value for name, value in metrics.items() if "second" not in name and "time" not in name})
    assert results[0]["eval_reward"] == pytest.approx(statistics.mean(reward.given))
    for other in results[1:]:
        assert other == pytest.approx(results[0], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 4, "logging_steps": 4},
        {"max_steps": 1, "gradient_accumulation_steps": 4, "steps_per_generation": 1},
    ],
)
def test_a_log_over_several_rollouts_counts_each_reward_once(make_trainer, column, options):
    reward = Patchy()
    (trainer := make_trainer(reward=reward, rows=ROWS, shuffle_dataset=False, **options)).train()
    expected = pytest.approx([statistics.mean(reward.given)])
    assert column(trainer, "reward") == column(trainer, "rewards/Patchy/mean") == expected
