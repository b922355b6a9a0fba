"""What the README shows and what the benchmarks run, so that neither rots."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers
from transformers import AutoModelForImageTextToText, AutoTokenizer

PACKAGE = Path(__file__).parents[1]
needs_auto_processor = pytest.mark.skipif(
    getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False), reason="this transformers needs torchvision"
)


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
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path)
    make_model(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path), *options])
    runpy.run_path(str(PACKAGE / "benchmarks" / script), run_name="__main__")
    assert expected in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_merge_benchmark_runs_on_a_tiny_model(monkeypatch, capsys):
    monkeypatch.syspath_prepend(PACKAGE / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["bench_merge.py", "--layers", "1", "--width", "64", "--runs", "bf16"])
    runpy.run_path(str(PACKAGE / "benchmarks/bench_merge.py"), run_name="__main__")
    assert re.search(r"bf16: .* peak 0\.\d+ GiB", capsys.readouterr().out)


@needs_auto_processor
def test_the_image_benchmark_runs_on_a_tiny_model(vision, tmp_path, monkeypatch, capsys):
    pytest.importorskip("datasets")
    options = ["--model", vision.save("idefics3", tmp_path), "--only", "elbowroom", "--completion-tokens", "3"]
    monkeypatch.setattr(sys, "argv", ["bench_images.py", *options])
    runpy.run_path(str(PACKAGE / "benchmarks/bench_images.py"), run_name="__main__")
    assert '"peak_bytes"' in capsys.readouterr().out


@needs_auto_processor
def test_the_picture_example_runs_on_a_tiny_model(vision, tmp_path, monkeypatch, capsys):
    if not (script := PACKAGE.parents[1] / "examples/read_pictures.py").exists():
        pytest.skip("needs the repository")
    config = vision.make_model("idefics3").config
    config.vision_config.update({"patch_size": 32, "image_size": 256})
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    vision.make_processor("idefics3").save_pretrained(tmp_path / "model")
    options = f"--model {tmp_path / 'model'} --steps 2 --held-out 3 --output-dir {tmp_path / 'out'}"
    monkeypatch.setattr(sys, "argv", [script.name, *options.split()])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"pictures: \d+% before, \d+% after", capsys.readouterr().out)
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 2
