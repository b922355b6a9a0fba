import io
import json
import sys
import time

import pytest


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_metrics_have_a_line_a_step_and_logs_are_their_means(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=6, logging_steps=3, num_iterations=2)
    trainer.train()
    steps = lines(tmp_path / "run/metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5, 6]
    assert steps[0]["reward"] == steps[1]["reward"] != steps[2]["reward"]
    assert [entry["step"] for entry in trainer.state.log_history] == [3, 6, 6]
    assert trainer.state.log_history[1]["reward"] == pytest.approx(sum(step["reward"] for step in steps[3:]) / 3)


def test_an_earlier_runs_files_are_kept_aside(make_trainer, tmp_path):
    for steps in (3, 1):
        make_trainer(max_steps=steps).train()
    assert len(lines(tmp_path / "run/metrics.jsonl")) == 1
    assert len(lines(tmp_path / "run/earlier-run/metrics.jsonl")) == 3


def test_people_see_progress_samples_and_a_plot(make_trainer, tmp_path, capsys, plot):
    def reward(completions, log_extra):
        log_extra("note", ["n"] * len(completions))
        return [0.25] * len(completions)

    options = {"disable_tqdm": False, "log_completions": True, "num_completions_to_print": 3}
    make_trainer(reward=reward, eval_dataset=[{"prompt": "a"}], eval_strategy="steps", **options).train()
    shown, stored = capsys.readouterr(), lines(tmp_path / "run/completions.jsonl")
    assert "step 2/2, reward 0.250" in shown.err
    assert "left]" in shown.err
    assert shown.out.count("  0.25  ") == 6
    assert repr(stored[0]["completion"]) in shown.out
    assert (len(stored), stored[0]["note"]) == (16, "n")
    assert [line["eval_reward"] for line in lines(tmp_path / "run/eval_metrics.jsonl")] == [0.25, 0.25]
    assert (tmp_path / "run" / plot).read_bytes().startswith(b"\x89PNG")


def test_samples_print_on_an_ascii_terminal(make_trainer, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    make_trainer(rows=[{"prompt": "café"}] * 4).train()
    assert b"'caf\\xe9'" in terminal.buffer.getvalue()


def test_tensorboard_reads_back_the_rewards(make_trainer, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer = make_trainer(report_to="tensorboard", run_name="mine")
    trainer.train()
    scalars = events.EventAccumulator(str(tmp_path / "run/runs/mine")).Reload().Scalars("train/reward")
    assert [s.value for s in scalars] == pytest.approx([entry["reward"] for entry in trainer.state.log_history[:2]])


def test_wandb_gets_the_options_and_the_rewards(make_trainer, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "DIR": str(tmp_path), "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_WATCH", "gradients")
    wandb = pytest.importorskip("wandb")
    trainer = make_trainer(report_to=["wandb"], run_name="mine", log_completions=True)
    try:
        trainer.train()
        assert (wandb.run.name, wandb.run.config["max_steps"]) == ("mine", 2)
        assert wandb.run.summary["train/reward"] == trainer.state.log_history[1]["reward"]
    finally:
        wandb.finish()
        wandb.teardown()


def test_a_tracker_that_is_not_installed_is_refused_at_the_start(make_trainer, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="pip install wandb"):
        make_trainer(report_to="wandb")


def test_a_step_logs_where_its_time_went(make_trainer, digit_reward):
    def slow(**columns):
        time.sleep(0.05)
        return digit_reward(**columns)

    (trainer := make_trainer(reward=slow, num_iterations=2)).train()
    sampled, reused = trainer.state.log_history[:2]
    assert sampled["time/rewards"] >= 0.05
    assert 0 < sum(sampled[f"time/{part}"] for part in ("rollout", "rewards", "update")) <= sampled["step_time"]
    tokens = 8 * sampled["completions/mean_length"]
    assert sampled["time/tokens_per_second"] == pytest.approx(tokens / sampled["time/rollout"])
    assert (reused["time/rollout"], reused["time/update"]) == (0, reused["step_time"])
