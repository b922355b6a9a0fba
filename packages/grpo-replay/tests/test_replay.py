import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from elbowroom.grpo_replay import GRPOConfig, ReplayBuffer
from elbowroom.grpo_replay.config.settings import ReplaySettings
from elbowroom.grpo_replay.rollout.replay import Replay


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


def next_batch(replay, groups, step):
    assert replay.needs_groups(step)
    replay.add(groups)
    return replay.take_batch()


def test_stored_groups_replace_flat_ones_whole_until_they_age_out(make_group):
    replay = Replay(ReplaySettings.of(GRPOConfig(replay_max_age=2, replay_buffer_size=4)), 2, seed=0)
    useful = make_group([5], [[6, 7, 8, 9, 1], [1]], reward=[1, 0], advantage=[1, -1])
    flat = make_group([4, 4, 4], [[6, 1], [7, 1]], reward=[0.7, 0.7])

    assert next_batch(replay, [useful, flat], 0) == [useful, flat]  # not twice in its own step
    replayed, left = next_batch(replay, [flat, flat], 2)
    assert (replayed.replayed, replayed.completions, replayed.prompt) == (True, useful.completions, useful.prompt)
    assert left is flat
    assert next_batch(replay, [flat, flat], 3) == [flat, flat]
    assert replay.metrics([])["replay/buffer_size"] == 0


def test_a_group_whose_signal_is_all_masked_is_not_stored(make_group):
    group = make_group([5], [[6], [7]], reward=[1, 0], advantage=[1, -1], truncated=[True, True])
    replay = Replay(ReplaySettings.of(GRPOConfig(mask_truncated_completions=True, replay_buffer_size=4)), 1, seed=0)
    assert replay.metrics(next_batch(replay, [group], 0))["replay/buffer_size"] == 0


@pytest.mark.parametrize("seed", range(30))
def test_with_a_share_every_fresh_group_is_used_once_and_none_twice_in_a_batch(make_group, seed):
    rng = random.Random(seed)
    size, age, kept = rng.randint(2, 9), rng.randint(1, 6), rng.choice([0, 0, 8, 50])
    share = rng.randint(1, size - 1)
    options = {"replay_share": share / size, "replay_max_age": age, "replay_buffer_size": kept}
    replay = Replay(ReplaySettings.of(GRPOConfig(per_device_train_batch_size=8 * size, **options)), size, seed)
    made, used = [], []
    for step in range(30):
        if replay.needs_groups(step):
            gains = [rng.choice([0, 1, 1]) for _ in range(size)]
            fields = [{"reward": [gain, 0], "advantage": [gain, -gain]} for gain in gains]
            made += [make_group([len(made) + n], [[6], [7]], step, **own) for n, own in enumerate(fields)]
            replay.add(made[-size:])
        available = [g for g in used if g.completions[0].advantage and step - g.policy_version <= age]
        batch = replay.take_batch()
        assert len({group.prompt for group in batch}) == len(batch) == size
        replayed = [replace(group, replayed=False) for group in batch if group.replayed]
        assert all(group in available for group in replayed)
        assert kept or len(replayed) == min(share, len(available))
        used += [group for group in batch if not group.replayed]
    useful = [group for group in used if group.completions[0].advantage]
    assert useful == [group for group in made if group.completions[0].advantage][: len(useful)]
    assert kept or used == made[: len(used)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_share_samples_whole_batches_less_often_and_corrects_what_is_old(make_trainer, column, device, is_async):
    sampled, seen = [], []

    def reward(completion_ids):
        sampled.append(len(completion_ids))
        return list(range(len(completion_ids)))

    options = {"replay_share": 0.5, "per_device_train_batch_size": 16, "max_steps": 7, "async_grpo": is_async}
    trainer = make_trainer(reward=reward, use_cpu=device == "cpu", **options)
    accumulate = trainer._learner.accumulate
    trainer._learner.accumulate = lambda groups, step: seen.append(groups) or accumulate(groups, step)
    trainer.train()
    assert sampled == [16] * 4
    assert column(trainer, "replay/replaced_groups") == [0] + [2] * 6
    assert all(g.is_corrected == (g.policy_version < step) for step, groups in enumerate(seen) for g in groups)
    assert all(gap > 0 for gap in column(trainer, "sampling/sampling_logp_difference/mean"))


def test_prompts_with_no_signal_are_skipped_and_tried_again(make_trainer, column):
    visits = []

    def p0_is_flat_until_its_fourth_group(prompts):
        visits.append(prompts[0])
        return [n * (prompts[0] != "p0" or visits.count("p0") > 3) for n in range(4)]

    options = {"per_device_train_batch_size": 4, "shuffle_dataset": False, "max_steps": 16, "skip_prompts_after": 2}
    trainer = make_trainer(
        reward=p0_is_flat_until_its_fourth_group, rows=[{"prompt": "p0"}, {"prompt": "p1"}], **options
    )
    trainer.train()
    assert "".join(prompt[1] for prompt in visits) == "0101" + "11" + "01" + "11" + "010101"
    assert column(trainer, "replay/skipped_prompts")[-1] == 4


def test_a_run_goes_on_when_every_prompt_is_skipped_and_a_stream_is_refused(make_trainer):
    options = {"reward": lambda prompts: [0] * len(prompts), "skip_prompts_after": 1, "max_steps": 4}
    assert make_trainer(rows=[{"prompt": "a"}], **options).train().global_step == 4

    class Stream:
        def __iter__(self):
            return iter([{"prompt": "a"}] * 9)

    with pytest.raises(ValueError, match="cannot be a stream"):
        make_trainer(rows=Stream(), **options).train()


@pytest.mark.parametrize("step", [4, 5])
def test_a_share_and_skipping_resume_bit_for_bit(make_trainer, digit_reward, weights_of, same, column, tmp_path, step):
    def reward(prompts, completion_ids):
        return [value * ("x" in prompt) for prompt, value in zip(prompts, digit_reward(completion_ids), strict=True)]

    options = {"replay_share": 0.5, "skip_prompts_after": 1, "per_device_train_batch_size": 16, "max_steps": 10}
    (whole := make_trainer(reward=reward, save_strategy="steps", save_steps=step, **options)).train()
    (resumed := make_trainer(reward=reward, output_dir=tmp_path / "again", **options)).train(
        tmp_path / f"run/checkpoint-{step}"
    )
    same(weights_of(resumed), weights_of(whole))
    assert column(resumed, "replay/skipped_prompts")[-1] == column(whole, "replay/skipped_prompts")[-1] > 0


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
