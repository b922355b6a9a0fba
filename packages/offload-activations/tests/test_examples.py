"""The README's example, and the benchmarks at toy size."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]


def test_the_readme_example_offloads():
    (example,) = re.findall(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert names["offload"].stats.offloaded_bytes > names["offload"].stats.kept_bytes


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("bench_cpu.py", "--settings plain both", "held at most"),
        ("bench_gpu.py", "--device cpu --width 128", "at save_on_cpu's peak"),
    ],
)
def test_the_benchmarks_run(script, options, expected):
    command = [sys.executable, PACKAGE / "benchmarks" / script, *f"--layers 1 --tokens 8 --steps 1 {options}".split()]
    assert expected in subprocess.check_output(command, text=True)
