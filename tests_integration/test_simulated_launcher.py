"""The simulated device's launcher, where the device cannot be built."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, that is the reason it gives")
def test_with_no_compiler_it_says_so_and_runs_nothing(tmp_path):
    command = [sys.executable, "-m", "simulated_cuda", "touch", tmp_path / "ran"]
    environment = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "ran").exists()) == (77, False)
    assert "there is no C++ compiler (`no-such-compiler`)" in done.stdout
