"""Nothing of an earlier run is destroyed or mixed in."""

import json
import subprocess
import sys

import peft
import pytest
import transformers
from safetensors.torch import load_file
from transformers import TrainerCallback

from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.files.output_dir import SAVING, scratch_folder

HOLD_LOCK = """
import sys, pathlib
from elbowroom.grpo_replay.files.output_dir import lock_output_dir
with lock_output_dir(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_second_live_run_is_refused_and_changes_nothing(make_trainer, tmp_path):
    class Intrude(TrainerCallback):
        def on_step_end(self, *_, **__):
            with pytest.raises(ValueError, match="Another run is using"):
                make_trainer().train()

    make_trainer(callbacks=[Intrude()]).train()
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"metrics.jsonl", "samples.jsonl", "report.html"}
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [1, 2]


def test_the_lock_holds_across_processes_and_ends_with_a_kill(make_trainer, tmp_path, capsys):
    (data := tmp_path / "rows.csv").write_text("prompt\na\n")
    flags = ["train", "--model", "none", "--dataset", str(data), "--reward", "length(target=1)"]
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        status = main([*flags, "--output-dir", str(tmp_path / "run")])
        holder.kill()
    assert (status, "Another run is using" in capsys.readouterr().err) == (2, True)
    assert make_trainer().train().global_step == 2


@pytest.mark.parametrize("first", ["model", "adapter"])
@pytest.mark.parametrize("second", ["model", "adapter"])
def test_earlier_weights_are_set_aside_whole(make_trainer, model_folder, lora, same, tmp_path, caplog, first, second):
    def run(what, seed):
        trainer = make_trainer(model_folder, peft_config=lora if what == "adapter" else None, seed=seed)
        trainer.save_model()
        trainer.train()
        trainer.save_model()  # It replaces its own.
        (file,) = tmp_path.glob("run/*model.safetensors")
        return file.name, {name: tensor.clone() for name, tensor in load_file(file).items()}

    name, weights = run(first, seed=1)
    run(second, seed=2)
    aside = tmp_path / f"run/earlier-{first}"
    assert {path.name for path in tmp_path.glob("run/earlier-*")} == {aside.name, "earlier-run"}
    same(load_file(aside / name), weights)
    assert json.loads((aside / "grpo_config.json").read_text())["seed"] == 1
    (peft.AutoPeftModelForCausalLM if first == "adapter" else transformers.AutoModelForCausalLM).from_pretrained(aside)
    assert f"now in earlier-{first} (1MiB)" in caplog.text


def test_going_back_to_a_checkpoint_keeps_the_later_ones(make_trainer, same, tmp_path):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    make_trainer(**options).train()
    weights = load_file(tmp_path / "run/checkpoint-2/model.safetensors")
    make_trainer(**options, learning_rate=0.5).train(tmp_path / "run/checkpoint-1")
    same(load_file(tmp_path / "run/earlier-checkpoint-2/model.safetensors"), weights)


def test_a_killed_save_is_cleared_and_a_live_one_is_not(make_trainer, tmp_path):
    (folder := tmp_path / "run").mkdir()
    with scratch_folder(folder, SAVING) as live:
        for name in (".saving-killed", ".checkpointing-killed"):
            (folder / name).mkdir()
            (folder / name / "model.safetensors").touch()
        make_trainer().save_model()
        assert list(folder.glob(".*")) == [live.parent]


def test_an_earlier_runs_results_are_not_merged_in(make_trainer, tmp_path):
    for name in ("first", "second"):
        (trainer := make_trainer()).train()
        trainer.save_metrics(name, {name: 1})
    assert json.loads((tmp_path / "run/all_results.json").read_text()) == {"second": 1}
    assert json.loads((tmp_path / "run/earlier-run/all_results.json").read_text()) == {"first": 1}


def test_going_back_loses_no_metrics_and_later_pruning_spares_the_first_branch(make_trainer, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    make_trainer(**options, max_steps=4).train()
    metrics = (tmp_path / "run/metrics.jsonl").read_text()
    make_trainer(**options | {"save_steps": 5}, max_steps=5).train(tmp_path / "run/checkpoint-2")
    make_trainer(**options, max_steps=6, save_total_limit=1).train(True)
    assert (tmp_path / "run/earlier-run/metrics.jsonl").read_text() == metrics
    assert sorted(path.name[-1] for path in tmp_path.glob("run/checkpoint-*")) == ["2", "4", "6"]


def test_a_start_that_fails_leaves_the_metrics_where_they_are(make_trainer, tmp_path):
    make_trainer().train()
    with pytest.raises(ValueError, match="ZeroDivision"):
        make_trainer(reward=lambda **_: 1 / 0).train()
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"metrics.jsonl", "samples.jsonl", "report.html"}


def test_a_run_does_not_move_its_own_base_model_aside(make_trainer, lora, tmp_path):
    make_trainer(save_strategy="steps", save_steps=2).train()
    with pytest.raises(ValueError, match="under the name of its base model"):
        make_trainer(tmp_path / "run/checkpoint-2", peft_config=lora, save_strategy="steps").train()


def test_an_earlier_models_chat_template_goes_with_it(make_trainer, tokenizer, tmp_path):
    make_trainer().save_model()
    template, tokenizer.chat_template = tokenizer.chat_template, None
    make_trainer().save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").chat_template is None
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run/earlier-model").chat_template == template
