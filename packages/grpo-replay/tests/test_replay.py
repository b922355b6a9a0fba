import math
import random
from collections import Counter

import pytest
import torch

from elbowroom.grpo_replay import GRPOConfig, ReplayBuffer
from elbowroom.grpo_replay.config.settings import ReplaySettings
from elbowroom.grpo_replay.rollout.replay import replay_groups


def filled(scores, max_size=100):
    buffer = ReplayBuffer(max_size, seed=0)
    for index, score in enumerate(scores):
        buffer.add(score, index)
    return buffer


@pytest.mark.parametrize("seed", range(20))
def test_keeps_the_highest_scores_in_a_min_heap(seed):
    rng = random.Random(seed)
    scores, size = [rng.choice([0, 1, rng.random()]) for _ in range(rng.randint(1, 40))], rng.randint(1, 9)
    buffer = filled(scores, size)
    kept = [entry[0] for entry in buffer.state_dict()["replay"]]
    assert sorted(kept) == sorted(scores)[-size:]
    assert all(kept[(index - 1) // 2] <= kept[index] for index in range(1, len(kept)))
    for n in range(2 * size):
        sample = buffer.sample(n)
        assert len(sample) == n
        assert n > len(buffer) or len(set(sample)) == n


@pytest.mark.parametrize("max_size", [0, -1])
def test_without_room_nothing_is_added(max_size):
    buffer = filled([1.0], max_size)
    assert len(buffer) == 0
    assert buffer.sample(1) is None


def test_ties_never_compare_the_data():
    buffer = ReplayBuffer(2)
    for value in range(3):
        buffer.add(torch.tensor(1.0), {"ids": torch.full((3,), value)})
    assert sorted(int(item["ids"][0]) for item in buffer.sample(2)) == [1, 2]


@pytest.mark.parametrize("n", [1, 5000])
def test_samples_in_proportion_to_score(n):
    buffer = filled([1, 3, 0, 6])
    counts = Counter(item for _ in range(5000 // n) for item in buffer.sample(n))
    assert [counts[index] / 5000 for index in range(4)] == pytest.approx([0.1, 0.3, 0, 0.6], abs=0.02)
    assert counts[2] == 0


def test_zero_and_extreme_scores():
    assert {filled([0, 0, 0]).sample(30)[index] for index in range(30)} == {0, 1, 2}
    assert filled([0, 5, 0]).sample(3)[0] == 1
    assert set(filled([1e308, 1e308, 5e-324]).sample(50)) == {0, 1}


@pytest.mark.parametrize("score", [math.nan, -0.1, math.inf])
def test_a_bad_score_is_refused(score):
    with pytest.raises(ValueError, match="score must be"):
        ReplayBuffer(1).add(score, "data")


def test_stored_groups_replace_flat_ones_whole_until_they_age_out(make_group):
    config, buffer = ReplaySettings.of(GRPOConfig(replay_max_age=2)), ReplayBuffer(4, seed=0)
    useful = make_group([5], [[6, 7, 8, 9, 1], [1]], reward=[1, 0], advantage=[1, -1])
    flat = make_group([4, 4, 4], [[6, 1], [7, 1]], reward=[0.7, 0.7])

    assert replay_groups([useful, flat], buffer, 0, config) == [useful, flat]  # not twice in its own step
    replayed, left = replay_groups([flat, flat], buffer, 2, config)
    assert (replayed.replayed, replayed.completions, replayed.prompt) == (True, useful.completions, useful.prompt)
    assert left is flat
    assert replay_groups([flat], buffer, 3, config) == [flat]
    assert len(buffer) == 0


def test_a_group_whose_signal_is_all_masked_is_not_stored(make_group):
    group = make_group([5], [[6], [7]], reward=[1, 0], advantage=[1, -1], truncated=[True, True])
    buffer = ReplayBuffer(4)
    replay_groups([group], buffer, 0, ReplaySettings.of(GRPOConfig(mask_truncated_completions=True)))
    assert len(buffer) == 0


@pytest.mark.parametrize("size", [0, 8])
def test_the_trainer_learns_from_replay_when_fresh_groups_are_flat(make_trainer, size):
    def signal_at_first(completions, trainer_state):
        return [float(index % 2 * (trainer_state.global_step == 0)) for index in range(len(completions))]

    options = {"replay_buffer_size": size, "replay_max_age": 2, "max_steps": 4, "learning_rate": 1e-4}
    trainer = make_trainer(reward=signal_at_first, **options)
    trainer.train()
    log = trainer.state.log_history[:4]
    assert [step["reward"] for step in log] == [0.5, 0, 0, 0]  # of fresh samples only
    assert [step["grad_norm"] > 0 for step in log] == [True, bool(size), bool(size), False]
    assert [step.get("replay/replaced_groups", 0) for step in log] == ([0, 2, 2, 0] if size else [0] * 4)


def test_unsolved_prompts_come_back_later_a_limited_number_of_times(make_trainer):
    steps = []

    def only_p0_is_hard(prompts, trainer_state):
        steps.extend([trainer_state.global_step] * ("p0" in prompts))
        return [0.5 if prompt == "p0" else 1.0 for prompt in prompts]

    rows = [{"prompt": f"p{n}"} for n in range(40)]
    options = {"max_rerolls": 2, "reroll_delay": 3, "max_steps": 12, "shuffle_dataset": False}
    make_trainer(reward=only_p0_is_hard, rows=rows, **options).train()
    assert steps == [0, 3, 6]


def test_rerolls_leave_half_of_the_places_to_new_prompts(make_trainer):
    options = {"max_rerolls": 99, "reroll_delay": 1, "max_steps": 8, "per_device_train_batch_size": 4}
    trainer = make_trainer(reward=lambda prompts: [0] * len(prompts), **options)
    trainer.train()
    assert 0 < sum(step["replay/rerolled_prompts"] for step in trainer.state.log_history[:8]) <= 4


def test_a_restored_buffer_draws_what_the_saved_one_would():
    saved, restored = ReplayBuffer(5, seed=1), ReplayBuffer(5, seed=2)
    for item in range(9):
        saved.add(item % 4, item)
    restored.load_state_dict(saved.state_dict())
    for buffer in (saved, restored):
        buffer.add(2, "new")
    assert [restored.sample(3) for _ in range(9)] == [saved.sample(3) for _ in range(9)]
