"""The command for a GPU, at toy size, so that no time on one is lost to a typo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "gpu_report.py"
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_with_no_gpu_it_fails_and_says_so():
    done = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, env=NO_GPU)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "There is no GPU here, so nothing was run.")


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_every_job_runs(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "--toy", "--output", tmp_path / "report.json"], env=NO_GPU)
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert len(results) == 7
    assert not {name: each["output"][-2000:] for name, each in results.items() if each["status"]}
