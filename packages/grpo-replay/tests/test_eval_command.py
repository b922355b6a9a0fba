import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.cli.evaluate import _for_evaluation
from elbowroom.grpo_replay.cli.main import main
from elbowroom.grpo_replay.report.scores import estimate, pass_at_k

REWARDS = """
def digits(completions, **_):
    print("noise")
    return [sum(map(str.isdigit, text)) for text in completions]

def known(answer, **_):
    return [None if answer[0] == "skip" else float(index < int(answer[0])) for index in range(len(answer))]
"""
ROWS = [{"prompt": f"{n}+1="} for n in range(6)]


@pytest.fixture
def score(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("scoring.py").write_text(REWARDS)

    def run(flags, reward="digits", device="cpu"):
        capsys.readouterr()
        common = f"--model {model_folder} --dataset rows.jsonl --reward scoring.py:{reward} --num-generations 4"
        common += f" --max-completion-length 6 --use-cpu {device == 'cpu'} --bf16 false"
        assert main(["eval", *common.split(), *flags.split()]) == 0
        return json.loads(capsys.readouterr().out) if "--json" in flags else capsys.readouterr().out

    return run


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) for text in completions]


def test_an_adapter_and_its_base_get_the_trainers_scores(score, make_trainer, model_folder, lora, device):
    options = {"peft_config": lora, "learning_rate": 0.05, "use_cpu": device == "cpu", "bf16": False}
    trainer = make_trainer(str(model_folder), digits, eval_dataset=ROWS, **options)
    before = trainer.evaluate()["eval_reward"]
    trainer.train(), trainer.save_model("out")
    after, files = trainer.evaluate()["eval_reward"], set(Path().rglob("*.json*"))
    found = score(f"--model out --baseline {model_folder} --json --lora-r 2 --beta 0.1", device=device)
    means = [found[title]["reward"]["mean"] for title in ("model", "baseline", "difference")]
    assert means == pytest.approx([after, before, after - before])
    assert after != before
    assert set(Path().rglob("*.json*")) == files


def test_pass_at_k_and_rows_with_no_reward(score):
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": "a", "answer": n}) for n in ("0", "1", "4", "skip")))
    found = score("--json --per-device-eval-batch-size 4 --reward length(target=3)", "known")["model"]
    assert [found[f"pass@{k}"]["mean"] for k in (1, 2, 4)] == pytest.approx([1.25 / 3, 1.5 / 3, 2 / 3])
    assert (found["pass@1"]["prompts"], found["length"]["prompts"]) == (3, 4)


def test_a_model_beside_itself_differs_by_nothing(score, model_folder):
    line = next(line for line in score(f"--baseline {model_folder}").splitlines() if line.startswith("reward "))
    assert line.endswith("0 (every prompt alike)")


def test_a_qlora_adapter_is_scored_on_its_quantized_base(score, make_trainer, model_folder, lora):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    options = {"peft_config": lora, "quantization_config": BitsAndBytesConfig(load_in_4bit=True)}
    (trainer := make_trainer(str(model_folder), digits, eval_dataset=ROWS, **options)).save_model("out")
    Path("run.yaml").write_text("use_vllm: true\nvllm_server_base_url: unused\nfp8: false\nlora_r: 4")
    found = score(f"--config run.yaml --model out --baseline {model_folder} --json")
    assert found["model"]["reward"]["mean"] == pytest.approx(trainer.evaluate()["eval_reward"])
    assert found["difference"]["reward"]["low"] is not None
    assert found["names"] == {"model": "out (4-bit)", "baseline": str(model_folder)}


def test_only_a_flag_quantizes_a_whole_model(score, model_folder):
    pytest.importorskip("bitsandbytes")
    Path("run.yaml").write_text("load_in_4bit: true")
    names = [score(f"--config run.yaml --json {flag}")["names"]["model"] for flag in ("", "--load-in-4bit")]
    assert names == [str(model_folder), f"{model_folder} (4-bit)"]


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at_k(6, passed, k) == pytest.approx(sum(min(subset) < passed for subset in subsets) / len(subsets))


def test_the_interval_is_that_of_the_normal_approximation_for_many_prompts():
    values = np.random.default_rng(1).random(400) < 0.3
    found, half = estimate(values * 1.0), 1.96 * values.std() / 20
    assert (found.low, found.high) == pytest.approx((values.mean() - half, values.mean() + half), abs=0.005)


def test_a_runs_replay_share_does_not_have_to_fit_the_batches_of_an_evaluation():
    config = GRPOConfig(replay_share=0.75, gradient_accumulation_steps=4, per_device_eval_batch_size=8)
    evaluation = _for_evaluation(config)
    assert (evaluation.replay_share, evaluation.generation_batch_size) == (0, 8)
