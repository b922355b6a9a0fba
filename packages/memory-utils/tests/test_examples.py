"""The README's example, and the benchmark at toy size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a budget")


def test_the_readme_example_runs_out_and_goes_on():
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=True)
    assert "ran out of memory" in done.stderr
    assert "host peak" in done.stdout


def test_the_benchmark_runs(monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(sys, "argv", ["", "--layers", "1", "--vocabulary", "64", "--tokens", "4", "--rounds", "1"])
    runpy.run_path(str(PACKAGE / "benchmarks" / "bench_overhead.py"), run_name="__main__")
    assert "MicroBatcher" in capsys.readouterr().out
