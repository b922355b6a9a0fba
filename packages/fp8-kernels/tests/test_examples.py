"""The README's example and the benchmarks, at toy size."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from elbowroom.fp8_kernels import load_fp8_model

PACKAGE = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def benchmark_output(monkeypatch, capsys):
    def run(script, *options):
        monkeypatch.syspath_prepend(PACKAGE / "benchmarks")
        monkeypatch.setattr(sys, "argv", [script, *map(str, options)])
        runpy.run_path(str(PACKAGE / "benchmarks" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.hub
def test_the_readme_example_trains_and_merges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    merged = AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
    assert merged(**names["batch"], labels=names["batch"]["input_ids"]).loss < names["loss"]


@pytest.mark.hub
def test_smollm2_survives_blocks_that_do_not_divide_its_width():
    text = " ".join((PACKAGE / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt")["input_ids"][:, :256]
    models = AutoModelForCausalLM.from_pretrained, lambda *a, **k: load_fp8_model(*a, block_size=(128, 128), **k)
    with torch.no_grad():
        before, after = (load(MODEL, dtype=torch.float32)(ids, labels=ids).loss.exp() for load in models)
    assert 0 < abs(after / before - 1) < 0.12


def test_the_speed_benchmarks_run(benchmark_output, device):
    options = "--device", device, "--width", 128, "--rounds", 1
    assert benchmark_output("bench_linear.py", *options, "--layers", 1).count("times dense") == 6
    assert "times axolotl's way" in benchmark_output("bench_mlp.py", *options, "--tokens", 8)


@pytest.mark.hub
def test_the_quality_benchmark_runs(benchmark_output, make_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(tmp_path)
    make_model(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path)
    assert benchmark_output("bench_quality.py", "--models", tmp_path, "--tokens", 8).count("KL 0.0") == 7
