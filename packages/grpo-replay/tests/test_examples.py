"""What the README shows and what the benchmarks run, so that neither rots."""

import re
import runpy
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]


@pytest.mark.hub
def test_the_readme_example_trains_an_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert len(Path("sums/metrics.jsonl").read_text().splitlines()) == 3
    assert Path("sums/adapter_model.safetensors").exists()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("bench_step.py", ["--only", "elbowroom", "--steps", "1"], '"peak_bytes"'),
        ("bench_replay.py", ["--steps", "10", "--seeds", "0"], "replay and re-rolls, mean"),
    ],
)
def test_benchmarks_run_on_a_tiny_model(make_model, tmp_path, monkeypatch, capsys, script, options, expected):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path)
    make_model(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path), *options])
    runpy.run_path(str(PACKAGE / "benchmarks" / script), run_name="__main__")
    assert expected in capsys.readouterr().out
