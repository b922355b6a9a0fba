import json
import sys
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM

from elbowroom.grpo_replay.cli.demo import demo
from elbowroom.grpo_replay.cli.demo_task import questions, right_word
from elbowroom.grpo_replay.cli.main import main

REWARDS = """
def vowels(completions, letters="aeiou", **_):
    return [sum(map(text.count, letters)) for text in completions]

def breaks(prompts, trainer_state):
    return [1 / (1 - trainer_state.global_step)] * len(prompts)
"""
QUICK = "--use-cpu --max-steps 2 --max_completion_length=4 --output-dir out --disable-tqdm"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("sums.csv").write_text("\ufeffPrompt;Answer\r\n1+1=;2\r\n\r\n2+2=;4\r\n")
    Path("my_rewards.py").write_text(REWARDS)


def run(command):
    return main(["train", *command.split()])


def saved(name):
    return [json.loads(line) for line in Path("out", name).read_text().splitlines()]


def test_yaml_and_flags_together_train_an_adapter(model_folder, plot):
    Path("run.yaml").write_text(
        f"model: {model_folder}\n"
        "dataset: sums.csv\n"
        "eval_dataset: sums.csv\n"
        "reward_funcs:\n"
        "  - numeric_answer\n"
        "  - {name: regex_format, pattern: '\\d+'}\n"
        "  - length(target=3)\n"
        "  - my_rewards.py:vowels(letters='ab')\n"
        "reward_weights: [1, 1, 1e-1, 1]\n"
        "learning_rate: 1e-2\n"
        "save_strategy: no\n"
        "use_vllm: false\n"
        "max_steps: 50\n"
        "lora_r: 4\n"
    )
    assert run(f"run.yaml {QUICK} --lora-alpha 8") == 0
    steps = saved("metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2]
    assert steps[0]["learning_rate"] == 0.01
    means = [steps[0][f"rewards/{name}/mean"] for name in ("numeric_answer", "regex_format", "length", "vowels")]
    assert steps[0]["reward"] == pytest.approx(sum(means) - 0.9 * means[2])
    assert [line["step"] for line in saved("eval_metrics.jsonl")] == [2]
    assert Path("out", plot).exists()
    assert not list(Path("out").glob("checkpoint-*"))
    model = AutoPeftModelForCausalLM.from_pretrained("out")
    assert (model.peft_config["default"].r, model.peft_config["default"].lora_alpha) == (4, 8)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(("flag", "weights"), [("", "model"), ("--load-in-4bit", "adapter_model")])
def test_trls_flags_alone(model_folder, flag, weights):
    if flag:
        pytest.importorskip("bitsandbytes")
    names = f"--model_name_or_path {model_folder} --dataset_name sums.csv --reward_funcs my_rewards.vowels exact_match"
    assert run(f"{names} {QUICK} --bf16 false --push_to_hub false {flag}") == 0
    assert Path("out", f"{weights}.safetensors").exists()
    assert saved("metrics.jsonl")[0]["rewards/vowels/mean"] > 0


def test_a_reward_that_breaks_is_named_and_the_training_so_far_is_kept(model_folder, capsys):
    assert run(f"--model {model_folder} --dataset sums.csv --reward my_rewards.py:breaks {QUICK}") == 1
    errors = capsys.readouterr().err
    assert "my_rewards.py" in errors
    assert "`breaks` raised ZeroDivisionError('division by zero') for the prompt '" in errors
    assert Path("out/interrupted/model.safetensors").exists()


@pytest.mark.parametrize(
    ("command", "files", "message"),
    [
        ("--dataset bad.jsonl", {"bad.jsonl": '{"prompt": "a"}\n{}'}, "bad.jsonl, line 2"),
        ("--dataset none.csv", {}, "There is no file none.csv"),
        ("--dataset q.csv --reward numeric_answer", {"q.csv": "prompt,answer\na,1\nb,two"}, "q.csv, line 3"),
        ("--dataset q.csv", {"q.csv": "prompt\na"}, "no column `answer`"),
        ("--reward exact_mach", {}, "Did you mean `exact_match`"),
        ("--reward regex_format", {}, "needs an option: regex_format(pattern=...)"),
        ("--reward regex_format(pattern='[')", {}, "unterminated character set"),
        ("--reward length(target=3,goal=2)", {}, "has no option `goal`"),
        ("--reward my_rewards.py:vowel", {}, "Did you mean `vowels`"),
        ("--reward none.py:f", {}, "Could not import none.py"),
        ("--deepspeed z.json", {}, "`deepspeed` is not supported"),
        ("--async-grpo --sequence-parallel", {}, "`sequence_parallel` and `async_grpo`"),
        ("--learning-rat 1", {}, "Did you mean `learning_rate`"),
        ("--max-steps many", {}, "`max_steps` must be a whole number, not 'many'"),
        ("--eval-strategy steps", {}, "give --eval-dataset"),
        ("--config c.yaml", {"c.yaml": "beta: 0\nbetta: 1"}, "c.yaml, line 2: There is no option `betta`"),
        ("--config c.yaml", {"c.yaml": "beta: 0\n\nbeta: 1"}, "c.yaml, line 3: `beta` is set twice"),
        ("--config c.yaml", {"c.yaml": "beta: 0,1"}, "c.yaml, line 1: `beta` must be a number"),
        ("--config c.yaml", {"c.yaml": "beta: 0\n\tseed: 1"}, "c.yaml, line 2: this is not valid YAML"),
        ("--config none.yaml", {}, "none.yaml"),
        ("", {}, "There is no model folder"),
    ],
)
def test_faults_are_named_before_the_model_loads(capsys, command, files, message):
    for name, text in files.items():
        Path(name).write_text(text)
    assert run(f"--model ./absent --dataset sums.csv --reward exact_match {command}") == 2
    assert message in capsys.readouterr().err


def test_help_describes_the_options(capsys):
    with pytest.raises(SystemExit):
        run("--help")
    assert "--replay-buffer-size N" in capsys.readouterr().out


def test_the_demo_task_has_distinct_questions_and_a_reward_that_hedging_cannot_earn():
    assert len({frozenset(row["choices"]) for row in questions(500, seed=0)}) == 500
    answers = ["Tiger.", "It is the tiger", "tiger, pear or bus", "pear", ""]
    assert right_word(answers, ["tiger"] * 5, [["tiger", "pear", "bus"]] * 5) == [1, 0.25, 0, 0, 0]


@pytest.mark.hub
def test_a_short_demo_teaches_the_real_model(capsys):
    before, after = demo("out", seed=0, max_steps=12, lr_scheduler_type="constant")
    assert after >= before + 0.3
    assert f"{before:.0%} before, {after:.0%} after" in capsys.readouterr().out
    assert all(0 <= step["reward"] <= 1 for step in saved("metrics.jsonl"))
    assert Path("out/adapter_model.safetensors").exists()


def test_a_yaml_file_after_a_list_flag_with_nested_numbers(model_folder):
    Path("run.yaml").write_text(
        "scale_rewards: false\nlr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs: {min_lr: 1e-7}\n"
    )
    lora = "--lora-target-modules q_proj,v_proj"
    assert run(f"--model {model_folder} --dataset sums.csv {QUICK} {lora} --reward exact_match run.yaml") == 0
    options = json.loads(Path("out/grpo_config.json").read_text())
    assert (options["scale_rewards"], options["lr_scheduler_kwargs"]) == ("none", {"min_lr": 1e-7})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-target-modules qproj", "qproj"),
        ("--reward broken.py:f", "broken.py, line 2"),
        ("--dataset long.csv", "long.csv, line 3: The prompt"),
    ],
)
def test_mistakes_that_show_late_are_messages_too(model_folder, capsys, flags, message):
    Path("broken.py").write_text("table = {}\ntable['a']\n")
    Path("long.csv").write_text(f"prompt,answer\na,1\n{'b' * 300},2\n")
    assert run(f"--model {model_folder} --dataset sums.csv --reward exact_match {QUICK} {flags}") == 2
    assert message in capsys.readouterr().err
