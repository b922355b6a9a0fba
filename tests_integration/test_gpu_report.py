"""The command for a GPU. It is rehearsed at toy size, so that no time on a card is lost to a typo."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import gpu_report
import simulated_cuda

STUCK_TESTS = """
import time
def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_hangs(): print(flush=True); time.sleep(60)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the report and its benchmarks need it")


def test_with_no_gpu_it_fails_and_says_so():
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, gpu_report.__file__], capture_output=True, text=True, env=no_gpu)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "There is no GPU here, so nothing was run.")


@pytest.mark.parametrize(("end", "status"), [("time limit", "timed out"), ("kill", "running")])
def test_an_early_end_loses_no_result_or_traceback(tmp_path, end, status):
    (tmp_path / "test_stuck.py").write_text(STUCK_TESTS)
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    # The clock that the report reads jumps past the limit once the failure has been written.
    code = f"""
import json, pathlib, time, gpu_report as g
path, clock = pathlib.Path({str(tmp_path / "report.json")!r}), time.monotonic
g.time.monotonic = lambda: clock() + 999 * ({end != "kill"} and path.exists() and "1 + 1" in path.read_text())
report = g.Report(path, {{}})
report.run(g.Job("first", ["-c", "print('a figure')"], 1), 99)
report.run(g.Job("tests", g.logged_pytest({str(tmp_path)!r}), 1), 99)
"""
    process, path = (
        psutil.Popen([sys.executable, "-c", code], cwd=gpu_report.ROOT / "tests_integration"),
        tmp_path / "report.json",
    )
    while end == "kill" and process.poll() is None:
        if path.exists() and "1 + 1" in path.read_text():
            for each in (process, *process.children(recursive=True)):
                each.send_signal(signal.SIGKILL)
        time.sleep(0.1)
    process.wait(120)

    first, tests = json.loads(path.read_text())["results"].values()
    assert (first["status"], first["output"], tests["status"]) == ("passed", "a figure\n", status)
    assert tests["counts"] == {"passed": 1, "failed": 2}
    assert ["no_such_package" in text or "assert (1 + 1) == 3" in text for text in tests["failed"].values()] == [
        True
    ] * 2
    assert end == "kill" or "in test_hangs" in tests["output"]


@pytest.mark.cuda
@pytest.mark.skipif(not simulated_cuda.is_active(), reason="needs the simulated device")
def test_every_job_runs_on_a_bare_machine(tmp_path):
    absent = ("datasets", "trl", "bitsandbytes", "wandb")
    environment = simulated_cuda.environment(hidden=absent)
    command = [sys.executable, gpu_report.__file__, "--toy", "--seconds", "3000", "--output", tmp_path / "report.json"]
    done = subprocess.run(command, env=environment)

    report = json.loads((tmp_path / "report.json").read_text())
    results = report["results"]
    assert not {name: each["output"][-3000:] for name, each in results.items() if each["status"] != "passed"}
    assert (done.returncode, report["card"], report["versions"]["datasets"]) == (0, "Simulated H100", "not installed")
    assert list(results) == ["learning", "rollout", "step", "tests", *gpu_report.BENCHMARKS]
    assert results["learning"]["output"].count("on cuda:0") == 2
    assert "toy, generate: " in results["rollout"]["output"]
    assert "times as fast" in results["step"]["output"]
    assert results["tests"]["counts"] == {"passed": 5}
