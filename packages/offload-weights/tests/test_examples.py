"""The README's example, and the benchmarks at toy size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]


def test_the_readme_example_streams():
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    stats = names["handle"].stats
    assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes < stats.loaded_bytes


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("bench_cpu.py", "--layers 1 --vocabulary 64 --tokens 4 --rounds 1 --share 0.5", "A LoRA step"),
        ("bench_gpu.py", "--device cpu --width 128 --layers 2 --tokens 4 --rounds 1", "times resident"),
        ("bench_folder.py", "--counts 5 10", "10 tensors"),
    ],
)
def test_the_benchmarks_run(script, options, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *options.split()])
    runpy.run_path(str(PACKAGE / "benchmarks" / script), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_importing_loads_no_other_library():
    code = "import sys, elbowroom.offload_weights; print({'transformers', 'accelerate', 'peft'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
