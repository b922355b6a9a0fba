"""Whatever ends a run, it leaves a checkpoint from which it goes on as if it had not stopped."""

import errno
import os
import signal
import sys
import time

import psutil
import pytest
import torch
from transformers import TrainerCallback

from elbowroom.grpo_replay.checkpoint import signals
from elbowroom.grpo_replay.report.files import RunFiles

# Steps that straddle generation batches and epochs, with replay, re-rolls and dropout.
OPTIONS = {"max_steps": 7, "replay_buffer_size": 4, "max_rerolls": 1, "reroll_delay": 1, "num_iterations": 2}
OPTIONS |= {"rows": [{"prompt": f"{n}="} for n in range(4)], "gradient_accumulation_steps": 1}


class Planted(Exception):
    pass


def failing_in(event, step):
    def fail(self, args, state, *_, **__):
        if state.global_step == step:
            raise Planted

    return type("Failing", (TrainerCallback,), {event: fail})()


def checkpoints(tmp_path):
    return sorted(path.name for path in tmp_path.glob("run/checkpoint-*"))


@pytest.mark.parametrize(
    ("event", "step", "saved"),
    [
        ("reward", 2, 2),
        ("reward", 4, 4),  # the first step of an epoch
        ("backward", 3, 3),
        ("on_pre_optimizer_step", 3, 3),
        ("on_optimizer_step", 2, 3),
        ("on_log", 3, 3),
        ("on_epoch_end", 4, 4),
        ("on_train_end", 7, 7),
    ],
)
def test_an_error_anywhere_saves_the_last_whole_step(
    make_trainer, digit_reward, lora, weights_of, same, tmp_path, device, event, step, saved
):
    def reward(trainer_state, **columns):
        return [1 / (trainer_state.global_step != step or event != "reward") * r for r in digit_reward(**columns)]

    def out_of_memory(_):
        if event == "backward" and broken.state.global_step == step:
            raise torch.OutOfMemoryError

    lora.lora_dropout, options = 0.2, OPTIONS | {"peft_config": lora, "use_cpu": device == "cpu"}
    make_trainer(**options | {"max_steps": saved, "save_strategy": "steps", "seed": 1}).train()  # an earlier run
    broken = make_trainer(**options, reward=reward, callbacks=[failing_in(event, step)])
    next(weight for weight in broken.model.parameters() if weight.requires_grad).register_hook(out_of_memory)
    with pytest.raises((Planted, ValueError, torch.OutOfMemoryError), match=f"Saved at step {saved}, in"):
        broken.train()
    assert checkpoints(tmp_path) == [f"checkpoint-{saved}"]
    assert (tmp_path / f"run/earlier-checkpoint-{saved}/adapter_model.safetensors").exists()
    (resumed := make_trainer(**options)).train(True)
    (whole := make_trainer(**options, output_dir=tmp_path / "whole")).train()
    same(weights_of(resumed), weights_of(whole))
    assert resumed.state.num_input_tokens_seen == whole.state.num_input_tokens_seen


@pytest.mark.parametrize("async_grpo", [False, True])
def test_a_bad_row_late_in_a_stream(make_trainer, tmp_path, async_grpo):
    class Stream:
        def __init__(self, late):
            self.late = late

        def __iter__(self):
            return ({"prompt": self.late if n == 12 else f"{n}="} for n in range(99))

    with pytest.raises(ValueError, match=r"(?s)Row 12 of .* empty.*Saved at step"):
        make_trainer(rows=Stream(""), max_steps=9, async_grpo=async_grpo).train()
    assert make_trainer(rows=Stream("a"), max_steps=9, async_grpo=async_grpo).train(True).global_step == 9


def test_an_error_before_the_first_update_claims_no_save(make_trainer, tmp_path, capsys):
    with pytest.raises(Planted) as raised:
        make_trainer(callbacks=[failing_in("on_step_begin", 0)]).train()
    assert not checkpoints(tmp_path)
    assert "Saved" not in capsys.readouterr().out + str(getattr(raised.value, "__notes__", ""))


def test_an_update_that_is_cut_short_is_marked_and_replaces_no_checkpoint(make_trainer, tmp_path, caplog):
    trainer = make_trainer(max_steps=5, save_strategy="steps", save_steps=2, save_total_limit=1)

    def half_a_state(optimizer, *_):
        if trainer.state.global_step == 3:
            optimizer.state[optimizer.param_groups[0]["params"][0]] = {"step": torch.tensor(0.0)}
            raise torch.OutOfMemoryError

    trainer.optimizer.register_step_pre_hook(half_a_state)
    with pytest.raises(torch.OutOfMemoryError, match="has step 3, and a part of the next"):
        trainer.train()
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert make_trainer(max_steps=5).train(True).global_step == 5
    assert "checkpoint-3 have a part of the next update" in caplog.text


def test_the_first_error_is_the_one_that_is_raised(make_trainer, monkeypatch, capsys):
    monkeypatch.setattr(torch, "save", lambda *_: 1 / 0)
    monkeypatch.setattr(RunFiles, "plot_reward", lambda _: 1 / 0)
    with pytest.raises(Planted, match=r"could not be saved.*This run has no checkpoint"):
        make_trainer(callbacks=[failing_in("on_step_begin", 1)]).train()
    assert "Saved" not in capsys.readouterr().out
    assert make_trainer().train().global_step == 2  # A plot that fails ends no run.


def test_a_disk_that_fills_between_checkpoints(make_trainer, monkeypatch, plot):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def torn_append(files, name, _):
        with (files._folder / name).open("a") as file:
            file.write('{"step": 3, "rew')
        full()

    class Fill(TrainerCallback):
        def on_save(self, *_, **__):
            monkeypatch.setattr(torch, "save", full)
            monkeypatch.setattr(RunFiles, "append", torn_append)

    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    with pytest.raises(OSError, match="No space") as raised:
        make_trainer(**options, callbacks=[Fill()]).train()
    assert "checkpoint-2 is still complete" in str(raised.value)
    monkeypatch.undo()
    assert make_trainer(**options).train(True).global_step == 4


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("is_signalled", [True, False])
def test_a_worker_that_is_ended_with_the_job_or_alone(make_trainer, tmp_path, is_signalled):
    def reward(completion_ids, trainer_state, **_):
        if trainer_state.global_step == 2:
            if is_signalled:
                os.kill(psutil.Process().ppid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
        return [ids[0] for ids in completion_ids]

    with pytest.raises(SystemExit if is_signalled else ValueError, match="^143" if is_signalled else "status -15"):
        make_trainer(reward=reward, reward_num_workers=1, max_steps=4).train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_step_that_outlasts_the_grace_time_is_given_up(make_trainer, digit_reward, tmp_path, monkeypatch, name):
    def reward(trainer_state, **columns):
        if trainer_state.global_step == 1:
            signal.raise_signal(getattr(signal, name))
            time.sleep(600)
        return digit_reward(**columns)

    monkeypatch.setattr(signals, "_GRACE", 0.1)
    with pytest.raises(SystemExit, match=f"^{128 + getattr(signal, name)}"):
        make_trainer(reward=reward).train()
    assert checkpoints(tmp_path) == ["checkpoint-1"]


@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_a_signal_during_the_closing_plot_saves_the_run(make_trainer, tmp_path, monkeypatch, plot):
    monkeypatch.setattr(RunFiles, "plot_reward", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=r"^143"):
        make_trainer().train()
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_a_child_that_a_reward_forks_can_be_terminated(make_trainer):
    def reward(prompts, **_):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return [float(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))] * len(prompts)

    (trainer := make_trainer(reward=reward, max_steps=1)).train()
    assert trainer.state.log_history[0]["reward"] == -signal.SIGTERM


def test_a_reward_that_exits_is_a_faulty_reward(make_trainer):
    with pytest.raises(ValueError, match=r"raised SystemExit\(0\)"):
        make_trainer(reward=lambda **_: sys.exit(0)).train()


def test_a_final_save_that_fails_names_the_last_checkpoint(make_trainer, tmp_path):
    (trainer := make_trainer(save_strategy="steps")).train()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="checkpoint-2 is still complete"):
        trainer.save_model(tmp_path / "file")
