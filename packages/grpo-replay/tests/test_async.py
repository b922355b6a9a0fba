"""The async trainer, importance correction, and rewards in workers."""

import asyncio
import math
import os
import random
import statistics
import threading
import time
from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

import elbowroom.grpo_replay as grpo
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.rollout.producer import Producer
from elbowroom.grpo_replay.rollout.source import GroupSource

pytestmark = pytest.mark.usefixtures("leaves_nothing_running")


def test_choosing_a_trainer(make_model, digit_reward):
    choose = grpo.GRPOStrategy.get_trainer_class
    assert [choose(), choose(True), choose(async_grpo=True)] == [
        *(grpo.GRPOTrainer, grpo.SequenceParallelGRPOTrainer, grpo.AsyncGRPOTrainer)
    ]
    with pytest.raises(ValueError, match="`sequence_parallel` and `async_grpo`"):
        choose(True, True)
    with pytest.raises(ValueError, match=r"get_trainer_class\(async_grpo=True\)"):
        grpo.GRPOTrainer(make_model(), digit_reward, grpo.GRPOConfig(async_grpo=True))


@pytest.mark.parametrize("is_adapted", [False, True])
def test_with_staleness_0_it_gives_the_plain_trainers_updates(make_trainer, lora, weights_of, same, device, is_adapted):
    lora.lora_dropout = 0.1
    options = {"max_steps": 5, "max_staleness": 0, "replay_buffer_size": 4, "max_rerolls": 1, "reroll_delay": 1}
    options |= {"peft_config": lora if is_adapted else None, "beta": 0.1, "use_cpu": device == "cpu"}
    ends = []
    for is_async in (False, True):
        (trainer := make_trainer(**options, async_grpo=is_async)).train()
        ends.append(weights_of(trainer))
    same(*ends)
    pairs = zip(trainer.model.parameters(), trainer._collector.policy.model.parameters(), strict=True)
    assert all((own.data_ptr() == clone.data_ptr()) != own.requires_grad for own, clone in pairs)


def test_each_group_has_the_log_probabilities_of_its_version(make_trainer, make_model, plain_logps, weights_of, column):
    """Also when the producer starts in the middle of an update."""
    versions, seen = [], []

    class Keep(TrainerCallback):
        def on_step_begin(self, *_, **__):
            versions.append(weights_of(trainer))

    class Halting(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data.add_(weight.grad, alpha=-0.3)
                time.sleep(0.002)

    model = make_model()
    options = {"callbacks": [Keep()], "optimizers": (Halting(model.parameters()), None), "max_staleness": 3}
    trainer = make_trainer(model, async_grpo=True, max_steps=10, **options)
    accumulate = trainer._learner.accumulate
    trainer._learner.accumulate = lambda groups, step: seen.extend(groups) or accumulate(groups, step)
    trainer.train()
    for group in seen:
        model.load_state_dict(versions[group.policy_version])
        expected = plain_logps(model, group.prompt.token_ids, group.completions[0].token_ids)
        assert group.completions[0].sampling_logps == pytest.approx(expected.tolist(), abs=1e-4)
    assert 0 < max(column(trainer, "async/staleness")) <= 3
    assert not any(column(trainer, "async/dropped_groups"))


def test_groups_that_are_too_stale_are_dropped_and_counted(make_trainer, column, monkeypatch):
    results, submit = [], Producer.submit
    monkeypatch.setattr(Producer, "submit", lambda *given: results.append(submit(*given)) or results[-1])

    class Slow(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            for result in results:
                result()

    trainer = make_trainer(async_grpo=True, max_steps=6, max_staleness=1, prefetch_depth=3, callbacks=[Slow()])
    trainer.train()
    assert max(column(trainer, "async/staleness")) == 1
    assert column(trainer, "async/dropped_groups")[:3] == [0, 0, 4]


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_corrected_gradient_equals_its_definition(make_trainer, make_group, make_model, plain_logps, mode):
    bounds = {"vllm_importance_sampling_clip_max": 1.5, "vllm_importance_sampling_clip_min": 0.5}
    trainer, model = make_trainer(vllm_importance_sampling_mode=mode, **bounds), make_model()
    prompt, completions, gains = [5, 6], [[7, 8, 9], [10, 11], [12, 13]], [1.0, -2.0, 0.5]
    shifts, total, sampled = [[0.1, 0.6, -0.2], [-0.9, 0.1], [0.2, 0.1]], 0, []
    for ids, gain, shift in zip(completions, gains, shifts, strict=True):
        logps = plain_logps(model, prompt, ids)
        sampled.append(tuple((logps.detach() - torch.tensor(shift)).tolist()))
        for logp, own in zip(logps, shift, strict=True):
            ratio = math.exp(own if mode.startswith("token") else sum(shift))
            held = min(max(ratio, 0.5), 1.5)
            total -= (held if mode.endswith("truncate") or held == ratio else 0) * gain * logp / 7
    total.backward()
    group = replace(make_group(prompt, completions, advantage=gains, sampling_logps=sampled), is_corrected=True)
    trainer._learner.accumulate([group], 2)
    torch.testing.assert_close(*([each.grad for each in own.parameters()] for own in (trainer.model, model)))


@pytest.mark.parametrize("seed", range(5))
def test_the_probability_mask_equals_its_definition(make_trainer, make_group, make_model, plain_logps, device, seed):
    trainer = make_trainer(async_grpo=True, max_probability_change=0.02, use_cpu=device == "cpu", bf16=False)
    rng, model, prompt, gains = random.Random(seed), make_model(), [5, 6], [1.0, -2.0, 0.5, -0.5]
    completions = [[rng.randrange(4, 40) for _ in range(6)] for _ in gains]
    total, masked, sampled = 0, 0, []
    for ids, gain in zip(completions, gains, strict=True):
        logps = plain_logps(model, prompt, ids)
        sampled.append(tuple(min(logp + rng.uniform(-2, 2), 0) for logp in logps.tolist()))
        for logp, earlier in zip(logps, sampled[-1], strict=True):
            now, then = math.exp(logp.item()), math.exp(earlier)
            if (now - then if gain > 0 else then - now) > 0.02:
                masked += 1
            else:
                total -= min(max(now / then, 1 if gain > 0 else 0), 3) * gain * logp / 24
    total.backward()
    group = replace(make_group(prompt, completions, advantage=gains, sampling_logps=sampled), is_corrected=True)
    assert 0 < trainer._learner.accumulate([group], 2)["sampling/masked_token_share"] == masked / 24
    gradients = ([weight.grad.cpu() for weight in own.parameters()] for own in (trainer.model, model))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_default_correction_is_by_token_for_async_and_for_long_replayed_completions():
    replaying = grpo.GRPOConfig(replay_share=0.5, gradient_accumulation_steps=2)
    assert replaying.vllm_importance_sampling_mode == "probability_mask"
    assert replace(replaying, max_completion_length=128).vllm_importance_sampling_mode == "sequence_mask"
    config = grpo.GRPOConfig(use_vllm=True)
    assert config.vllm_importance_sampling_mode == "sequence_mask"
    assert replace(config, async_grpo=True).vllm_importance_sampling_mode == "probability_mask"
    given = replace(config, async_grpo=True, vllm_importance_sampling_mode="sequence_mask")
    assert replace(given).vllm_importance_sampling_mode == "sequence_mask"


def test_the_plain_trainer_makes_the_same_updates_from_the_same_lagged_samples(
    make_trainer, weights_of, same, monkeypatch
):
    recorded, collect = [], GroupSource.collect
    options = {"max_steps": 8, "max_staleness": 3, "vllm_importance_sampling_mode": "probability_mask"}
    monkeypatch.setattr(GroupSource, "collect", lambda *given: recorded.append(collect(*given)) or recorded[-1])
    (ahead := make_trainer(async_grpo=True, **options)).train()
    assert any(metrics["async/staleness"] for *_, metrics in recorded)
    monkeypatch.setattr(GroupSource, "collect", lambda *_: recorded.pop(0))
    (plain := make_trainer(**options)).train()
    same(weights_of(plain), weights_of(ahead))


@pytest.mark.parametrize("options", [{"replay_buffer_size": 4}, {"num_iterations": 2, "max_staleness": 4}])
def test_reward_rises_with_evaluation_between_and_a_resume(make_trainer, column, options):
    options = options | {"async_grpo": True, "max_steps": 36, "per_device_train_batch_size": 16, "eval_steps": 9}
    options |= {
        "eval_strategy": "steps",
        "eval_dataset": [{"prompt": "1="}],
        "save_strategy": "steps",
        "save_steps": 18,
    }
    options |= {"learning_rate": 3e-3}

    class Crash(TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyError

    with pytest.raises(KeyError):
        make_trainer(**options, callbacks=[Crash()]).train()
    (trainer := make_trainer(**options)).train(True)
    rewards = column(trainer, "reward")
    assert statistics.fmean(rewards[-6:]) > statistics.fmean(rewards[:6]) + 0.15
    assert len(column(trainer, "eval_reward")) == 4
    assert column(trainer, "sampling/importance_sampling_ratio/mean")


def test_an_error_in_the_producer_reaches_the_caller_and_the_trainer_works_again(make_trainer, monkeypatch):
    run, calls = LocalEngine.run, []

    def failing(*arguments):
        calls.append(threading.current_thread().name)
        return run(*arguments) if len(calls) != 3 else {}["broken"]

    monkeypatch.setattr(LocalEngine, "run", failing)
    trainer = make_trainer(async_grpo=True, max_steps=5)
    with pytest.raises(KeyError, match="broken"):
        trainer.train()
    assert (trainer.state.global_step, set(calls)) == (2, {"grpo-producer"})
    assert trainer.train().global_step == 5


@pytest.mark.parametrize("is_async_reward", [False, True])
def test_an_error_in_the_trainer_stops_a_reward_that_hangs(make_trainer, is_async_reward):
    def hangs(prompts, **_):
        time.sleep(999 * ("late" in prompts))
        return [0.0] * len(prompts)

    async def waits(prompts, **_):
        await asyncio.sleep(999 * ("late" in prompts))
        return [0.0] * len(prompts)

    class Crash(TrainerCallback):
        def on_step_end(self, *_, **__):
            time.sleep(0.3)
            raise KeyError

    rows = [{"prompt": text} for text in ("a", "b", "late", "late")]
    options = {"async_grpo": True, "shuffle_dataset": False, "reward_num_workers": 1, "callbacks": [Crash()]}
    with pytest.raises(KeyError):
        make_trainer(reward=waits if is_async_reward else hangs, rows=rows, **options).train()


def test_a_producer_that_outlasts_its_run_does_not_hold_up_the_next(make_trainer, monkeypatch, caplog):
    monkeypatch.setattr("elbowroom.grpo_replay.rollout.producer._PATIENCE", 0)
    delays, stops = iter([0, 0.5]), iter([True])

    class Stop(TrainerCallback):
        def on_step_end(self, _, __, control, **___):
            control.should_training_stop |= next(stops, False)

    def reward(prompts, **_):
        time.sleep(next(delays, 0))
        return [0.0] * len(prompts)

    trainer = make_trainer(reward=reward, async_grpo=True, max_steps=3, callbacks=[Stop()])
    assert [trainer.train().global_step for _ in range(2)] == [1, 3]
    assert "still running" in caplog.text
    assert trainer.evaluate([{"prompt": "a"}])["eval_reward"] == 0


def test_workers_give_the_same_rewards_and_stop_one_that_is_late(make_trainer, column, weights_of, same, caplog):
    def reward(completion_ids, prompts, log_metric, trainer_state, **_):
        print("this must not disturb the worker's replies")
        log_metric("process", os.getpid())
        while prompts[0] == "spin":
            pass
        return [ids[0] / 50 + trainer_state.global_step for ids in completion_ids]

    async def slow(prompts, **_):
        await asyncio.sleep(99)

    trainers = [make_trainer(reward=reward, reward_num_workers=count) for count in (0, 2)]
    for trainer in trainers:
        trainer.train()
    same(*map(weights_of, trainers))
    assert os.getpid() not in column(trainers[1], "process")

    rows = [{"prompt": "spin"}, {"prompt": "a"}]
    (trainer := make_trainer(reward=[reward, slow], rows=rows, reward_num_workers=1, reward_timeout=4.0)).train()
    assert (column(trainer, "rewards/reward/timed_out"), column(trainer, "rewards/slow/timed_out")) == (
        [0.5] * 2,
        [1] * 2,
    )
    assert "`reward` passed its 4 s for the prompt 'spin'" in caplog.text


@pytest.mark.parametrize(
    ("reward", "options", "message"),
    [
        (lambda **_: os._exit(7), {"reward_num_workers": 1}, "ended with status 7"),
        (lambda **_: 1 / 0, {"reward_num_workers": 1}, "raised ZeroDivisionError.* for the prompt"),
        (lambda lock=threading.Lock(), **_: [], {"reward_num_workers": 1}, "cannot go to a worker"),  # noqa: B008
        (lambda **_: [], {"reward_timeout": 1}, "Set `reward_num_workers`"),
    ],
)
def test_a_workers_faults_are_named(make_trainer, reward, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(reward=reward, **options).train()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_producer_has_its_own_stream_and_takes_weights_in_the_trainers(make_trainer, monkeypatch):
    events, wait, copy = [], torch.cuda.Stream.wait_stream, torch._foreach_copy_

    def note(what, stream):
        if threading.current_thread().name == "grpo-producer":
            events.append((what, stream))

    def reward(completion_ids, **_):
        note("samples", torch.cuda.current_stream())
        return [ids[0] for ids in completion_ids]

    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda own, other: note(own, other) or wait(own, other))
    monkeypatch.setattr(
        torch, "_foreach_copy_", lambda *lists: note("copies", torch.cuda.current_stream()) or copy(*lists)
    )
    with torch.cuda.stream(trainers := torch.cuda.Stream()):
        make_trainer(reward=reward, async_grpo=True, use_cpu=False).train()
    producers = events[-1][1]
    events = [
        event for event in events if {*event} <= {trainers, producers, "copies", "samples"}
    ]  # Graphs have a third.
    assert producers not in (trainers, torch.cuda.default_stream())
    assert events == [(trainers, producers), ("copies", trainers), (producers, trainers), ("samples", producers)] * 2


@pytest.mark.parametrize(("staleness", "is_said"), [(2, True), (4, False)])
def test_it_says_so_if_replay_leaves_nothing_to_sample_ahead(make_trainer, caplog, staleness, is_said):
    make_trainer(async_grpo=True, replay_share=0.75, per_device_train_batch_size=16, max_staleness=staleness).train()
    assert ("Set `max_staleness` to 4" in caplog.text) == is_said
