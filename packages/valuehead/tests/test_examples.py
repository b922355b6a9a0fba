"""The README's example, and the PPO example and the benchmark at toy size."""

import random
import re
import runpy
import statistics
import sys
from pathlib import Path

import pytest
import torch
from transformers import BatchEncoding

PACKAGE = Path(__file__).parents[1]


@pytest.mark.hub
def test_the_readme_example(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {})
    assert names["scores"] == names["values"][0, -1]
    assert (tmp_path / "critic" / "value_head.safetensors").exists()


class Numbers:
    eos_token_id = 1

    def __call__(self, texts, **_):
        return BatchEncoding({"input_ids": torch.full((len(texts), 3), 2)})

    def batch_decode(self, ids, **_):
        return ids


def test_the_examples_loop_raises_the_reward(llama, monkeypatch):
    random.seed(0)
    adam, train = torch.optim.Adam, runpy.run_path(str(PACKAGE / "examples" / "ppo_sentiment.py"))["train"]
    monkeypatch.setattr(torch.optim, "Adam", lambda groups, lr: adam(groups, 0.01))  # for a model of this size
    rewards = [reward for reward, *_ in train(llama.model(), Numbers(), lambda ids: (ids > 40).float().mean(1) * 4, 16)]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:3]) + 0.5


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--layers=1", "--vocabulary=64", "--tokens=4", "--rounds=1", "--times-only"])
    runpy.run_path(str(PACKAGE / "benchmarks" / "bench_values.py"), run_name="__main__")
    assert "times the backbone" in capsys.readouterr().out
