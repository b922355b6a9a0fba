"""A run that stops, for any reason, goes on as if it had not."""

import dataclasses
import datetime
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from elbowroom.grpo_replay.checkpoint import folders, manager

HERE = Path(__file__).parent
REPLAY = {"replay_buffer_size": 4, "max_rerolls": 2, "reroll_delay": 2}


def patchy(completion_ids, prompts, **_):
    """Some groups have no signal, and the rest depend on the global random state."""
    return [
        (len(prompt) % 2) * (ids[0] / 50 + random.random() / 9)
        for ids, prompt in zip(completion_ids, prompts, strict=True)
    ]


def lines(folder):
    found = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if "time" not in name} for line in found]


class Stream:
    def __iter__(self):
        return ({"prompt": f"{'x' * (n % 3)}{n}=", "day": datetime.date(2000, 1, n + 1)} for n in range(9))


@pytest.mark.parametrize(
    "options",
    [
        {**REPLAY, "lora_dropout": 0.2, "beta": 0.1},
        {**REPLAY, "rows": Stream(), "steps_per_generation": 3, "num_iterations": 2, "per_device_train_batch_size": 4},
        {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "optim": "adafactor", "logging_steps": 3},
    ],
)
def test_a_resumed_run_is_bit_equal(make_trainer, lora, weights_of, same, column, tmp_path, device, options):
    if "lora_dropout" in options:
        lora.lora_dropout, options = options["lora_dropout"], options | {"peft_config": lora}
        del options["lora_dropout"]
    options = options | {"reward": patchy, "max_steps": 8, "save_strategy": "steps", "save_steps": 1}
    (whole := make_trainer(**options, use_cpu=device == "cpu")).train()
    expected = lines(tmp_path / "run")
    for step in (2, 5, 8):
        (resumed := make_trainer(**options, use_cpu=device == "cpu")).train(tmp_path / f"run/checkpoint-{step}")
        same(weights_of(resumed), weights_of(whole))
        assert lines(tmp_path / "run") == expected
        assert column(resumed, "reward") == column(whole, "reward")
        assert column(resumed, "train_loss") == column(whole, "train_loss")
    if "beta" in options and "max_rerolls" in options:
        assert sum(column(whole, "replay/replaced_groups")) and sum(column(whole, "replay/rerolled_prompts"))  # noqa: PT018


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_kill_9_at_random_moments(model_folder, tmp_path):
    done = subprocess.run(
        [sys.executable, HERE / "killed_runs.py", model_folder, tmp_path], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["kills"] >= 20
    assert report["while_saving"] >= 2
    assert report["resumes"] >= 10


@pytest.fixture
def ctrl_c_interrupts():
    """A shell's background job starts with SIGINT ignored, and the trainer leaves an ignored signal alone."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("ctrl_c_interrupts")
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_exits(make_trainer, digit_reward, weights_of, same, tmp_path, number, error):
    def reward(trainer_state, **columns):
        if trainer_state.global_step == 2:
            signal.raise_signal(number)
        return digit_reward(**columns)

    handler = signal.getsignal(number)
    with pytest.raises(error):
        make_trainer(reward=reward, max_steps=5).train()
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-3"]
    assert signal.getsignal(number) is handler
    (resumed := make_trainer(max_steps=5, resume_from_checkpoint=True)).train()
    (whole := make_trainer(max_steps=5)).train()
    same(weights_of(resumed), weights_of(whole))


def test_an_epochs_end_and_a_longer_schedule_after_a_resume(make_trainer, column, tmp_path):
    options = {"eval_strategy": "epoch", "eval_dataset": [{"prompt": "a"}], "save_strategy": "steps", "save_steps": 6}
    make_trainer(**options, max_steps=6).train()
    (trainer := make_trainer(**options, max_steps=8, output_dir=tmp_path / "other")).train(
        tmp_path / "run/checkpoint-6"
    )
    assert [entry["step"] for entry in trainer.state.log_history if "eval_reward" in entry] == [6, 8]
    assert column(trainer, "learning_rate")[6:] == pytest.approx([0.01 * 2 / 8, 0.01 / 8])

    make_trainer(**options, max_steps=7, output_dir=tmp_path / "run").train(tmp_path / "other/checkpoint-8")
    assert len(lines(tmp_path / "run/earlier-run")) == 6


SAVING = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}


def test_a_full_disk_leaves_the_last_checkpoint_whole(make_trainer, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Fill(TrainerCallback):
        def on_save(self, *_, **__):
            monkeypatch.setattr(torch, "save", full)

    with pytest.raises(OSError, match=r"checkpoint-2 could not be written.*No space.*checkpoint-1 is still complete"):
        make_trainer(**SAVING, save_total_limit=1, callbacks=[Fill()]).train()
    monkeypatch.undo()
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == ["checkpoint-1"]
    assert make_trainer(**SAVING, save_total_limit=1).train(True).global_step == 3
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-3"]


def test_damage_is_named_and_the_one_before_is_offered(make_trainer, tmp_path):
    make_trainer(**SAVING).train()
    last = tmp_path / "run/checkpoint-3"
    for name in ("training_state.pt", "progress.json", "model.safetensors", "checkpoint.json"):
        data = (last / name).read_bytes()
        (last / name).write_bytes(data[:-2] + bytes([data[-2] ^ 4]) + data[-1:])
        with pytest.raises(
            ValueError, match=rf"checkpoint-3 cannot be used: {name} is damaged.*resume from .*checkpoint-2"
        ):
            make_trainer(**SAVING).train(True)
        (last / name).write_bytes(data)


class Hostile:
    def __reduce__(self):
        return pytest.fail, ("a pickle's code was run",)


def test_what_does_not_fit_is_refused_before_anything_changes(make_trainer, lora, tmp_path):
    make_trainer(**SAVING).train()
    before, last = lines(tmp_path / "run"), tmp_path / "run/checkpoint-1"
    for options, message in [
        ({"num_generations": 2}, "`num_generations` was 4"),
        ({"peft_config": lora}, "not trained"),
        ({"rows": [{"prompt": "a"}] * 5}, "had 12 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(**options).train(last)
    torch.save({"weights": Hostile()}, last / "training_state.pt")
    manifest = json.loads((last / "checkpoint.json").read_text())
    manifest["files"]["training_state.pt"] = folders._fingerprint(last / "training_state.pt")
    for version, message in ((1, "holds more than tensors"), (2, "newer elbowroom")):
        (last / "checkpoint.json").write_text(json.dumps(manifest | {"version": version}))
        with pytest.raises(ValueError, match=message):
            make_trainer().train(last)
    assert lines(tmp_path / "run") == before


def test_the_last_checkpoint_is_the_latest_runs(make_trainer, tmp_path):
    make_trainer(**SAVING).train()
    make_trainer(**SAVING | {"max_steps": 1}).train()
    assert folders.find_checkpoint(True, tmp_path / "run")[0].name == "checkpoint-1"
    assert (tmp_path / "run/earlier-checkpoint-1/checkpoint.json").exists()


def test_the_stored_sample_of_format_1(make_trainer, lora, weights_of, column, by_quantile, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lora.target_modules, sample = {"q_proj"}, HERE / "samples" / "checkpoint-2"
    options = {
        **REPLAY,
        "reward": patchy,
        "peft_config": lora,
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
    }
    with by_quantile():
        (whole := make_trainer(**options, output_dir="run")).train()
    if not sample.exists() and os.environ.get("WRITE_SAMPLES"):
        shutil.copytree(tmp_path / "run/checkpoint-2", sample)
    (resumed := make_trainer(**options)).train(sample)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=1e-3, atol=1e-4)
    assert column(resumed, "reward") == pytest.approx(column(whole, "reward"))


def test_the_stored_sample_of_a_whole_model(make_trainer, make_model, same, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample, options = HERE / "samples" / "whole" / "checkpoint-2", {"output_dir": "run", "beta": 0.1}
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "steps", "save_steps": 2}
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    if not sample.exists() and os.environ.get("WRITE_SAMPLES"):
        with monkeypatch.context() as patch:  # as another transformers might write it
            patch.setattr(manager, "asdict", lambda state: dataclasses.asdict(state) | {"unknown_field": 1})
            make_trainer(make_model(**shape), **options).train()
        shutil.copytree(tmp_path / "run/checkpoint-2", sample)
    (trainer := make_trainer(make_model(**shape), **options | {"save_strategy": "no"})).train(sample)
    stored = torch.load(sample / "training_state.pt", weights_only=True)
    same(trainer.model.state_dict(), load_file(sample / "model.safetensors"))
    same(trainer.optimizer.state_dict()["state"], stored["stepper"]["optimizer"]["state"])
    same(trainer._learner.reference.state_dict()["weights"], stored["reference"])
    assert trainer.state.global_step == 2


def test_a_step_with_a_gradient_that_is_not_finite_is_skipped_and_reported(
    make_trainer, weights_of, same, tmp_path, caplog
):
    trainer = make_trainer(max_steps=1)
    before = weights_of(trainer)
    trainer.model.lm_head.weight.register_hook(lambda grad: grad * torch.inf)
    trainer.train()
    same(weights_of(trainer), before)
    assert lines(tmp_path / "run")[0]["skipped_step"] == 1
    assert "step 1 is not finite" in caplog.text
