"""Run what needs a GPU, the most important first, from a bare checkout, offline, within 8 minutes.

It needs only torch, triton, transformers, peft, safetensors and pytest. It goes on after a failure. One JSON file has
the card, the versions and every result, and is kept up to date while a job runs.
"""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ("torch", "triton", "transformers", "peft", "accelerate", "trl", "datasets", "bitsandbytes")
TEST_LOG = "GPU_REPORT_TEST_LOG"  # The variable that names the file for a job's test results.
# Each benchmark, with its options at real size and at toy size.
BENCHMARKS = {
    "fp8-kernels/linear": ("", "--width 128 --layers 1 --rounds 1"),
    "fp8-kernels/mlp": ("", "--width 128 --tokens 8 --rounds 1"),
    "offload-weights/gpu": ("--layers 6 --rounds 3", "--width 128 --layers 2 --tokens 4 --rounds 1"),
    "offload-activations/gpu": ("--layers 6 --steps 2", "--width 128 --layers 1 --tokens 8 --steps 1"),
    "grpo-replay/budget": (
        "large --device cuda --layers 4 --budgets 3GiB",
        "large --device cuda --layers 1 --width 80",
    ),
    "grpo-replay/sweep": ("--layers 8 --budget 6GiB", "--toy --prompt 4 --completion 4 --draft 2"),
    "memory-utils/overhead": (
        "--device cuda --rounds 5",
        "--device cuda --layers 1 --vocabulary 64 --tokens 4 --rounds 1",
    ),
}


class Job(NamedTuple):
    name: str
    arguments: list[str]  # For Python.
    share: float  # Of the time that is left when it starts.


def all_jobs(is_toy):
    def benchmark(name, options):
        package, stem = name.split("/")
        return [f"packages/{package}/benchmarks/bench_{stem}.py", *options[is_toy].split()]

    toy_step = "--width 64 --layers 1 --vocabulary 64 --prompt 8 --completion 4 --steps 1"
    yield Job("learning", ["tests_integration/learning_run.py", *["--toy"] * is_toy], 0.2)
    toy_rollout = "--shapes toy --prompts 1 --generations 2 --prompt 4 --completion 4"
    yield Job("rollout", benchmark("grpo-replay/rollout", ("", toy_rollout)), 0.45)
    yield Job("step", benchmark("grpo-replay/gpu", ("", toy_step)), 0.3)
    # The trainer's tests come first. At toy size every file is imported, and a test of each package runs.
    folders = sorted(ROOT.glob("packages/*/tests"), key=lambda folder: folder.parent.name != "grpo-replay")
    few = "(test_reward_rises and defaults) or test_gpu_memory_falls or test_state_moves or test_real_failures"
    options = ["-k", few] if is_toy else ["--numprocesses=8"] if find_spec("xdist") else []
    yield Job("tests", logged_pytest("-m", "cuda and not hub", *options, *map(str, folders), "tests_integration"), 0.6)
    for index, (name, options) in enumerate(BENCHMARKS.items()):
        yield Job(name, benchmark(name, options), min(2 / (len(BENCHMARKS) - index), 1))


def logged_pytest(*arguments):
    return ["-m", "pytest", "-p", "gpu_report", "-q", "--tb=short", "--continue-on-collection-errors", *arguments]


# pytest loads this file as a plugin, and calls these two. It would print tracebacks only at its end.
def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        with Path(os.environ[TEST_LOG]).open("a") as log:
            print(json.dumps([report.nodeid, report.outcome, report.longreprtext]), file=log)


def pytest_collectreport(report):
    if report.failed:
        pytest_runtest_logreport(report)


class Report:
    def __init__(self, path, header):
        self._path, self.contents = path, header | {"results": {}}

    def run(self, job, seconds):
        """Run one job, and give its result. The file has all of it but the last second, whenever this process ends."""
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            output, tests = Path(folder, "output"), Path(folder, "tests")
            tests.touch()

            def write(status):
                result = {"status": status, "seconds": round(time.monotonic() - started, 1), **_test_results(tests)}
                self.contents["results"][job.name] = result | {"output": output.read_text(errors="replace")}
                (partial := self._path.with_name(f"{self._path.name}.partial")).write_text(
                    json.dumps(self.contents, indent=2)
                )
                partial.replace(self._path)

            process, status = _start(job.arguments, output, tests), "timed out"
            try:
                while time.monotonic() < started + seconds:
                    write("running")
                    with suppress(subprocess.TimeoutExpired):
                        status = "failed" if process.wait(1) else "passed"
                        break
            except BaseException:
                status = "interrupted"
                raise
            finally:
                _stop(process)
                write(status)
        return self.contents["results"][job.name]


def _start(arguments, output, tests):
    paths = [os.environ.get("PYTHONPATH"), *sorted(ROOT.glob("packages/*/src")), ROOT / "tests_integration"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), TEST_LOG: str(tests)}
    environment |= dict.fromkeys(("HF_HUB_OFFLINE", "PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"), "1")
    environment.pop("PYTEST_XDIST_WORKER", None)  # Under another pytest, a job would take itself for a worker.
    with output.open("wb") as file:
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)


def _stop(process):
    """At SIGABRT, each Python process of a job that still runs prints where its threads are."""
    with suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGABRT)
            time.sleep(1)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _test_results(log):
    # What follows the last newline is still being written.
    lines = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    if not lines:
        return {}
    by_outcome = {
        kind: {name: text for name, outcome, text in lines if outcome == kind} for kind in ("failed", "skipped")
    }
    return {"counts": Counter(outcome for _, outcome, _ in lines), **by_outcome}


def _card():
    """Another process asks, so that this one holds no memory on the card."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def main():
    names = [job.name for job in all_jobs(False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("cuda-report.json"))
    parser.add_argument("--seconds", type=float, default=460, help="for all jobs together")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="JOB", help=f"of {', '.join(names)}")
    parser.add_argument("--toy", action="store_true", help="run the same commands at toy size")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if not (card := _card()):
        return "There is no GPU here, so nothing was run."
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The report was stopped. It has every result so far."))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A job that is stopped need not write its memory to disk.
    versions = {name: metadata.version(name) if find_spec(name) else "not installed" for name in LIBRARIES}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report = Report(options.output, {"card": card, "toy": options.toy, "versions": versions})
    jobs = [job for job in all_jobs(options.toy) if job.name in options.only]
    for job in jobs:
        share = max(job.share, 1 / (len(jobs) - jobs.index(job)))  # With `--only`, fewer jobs share the time.
        result = report.run(job, share * (deadline - time.monotonic()))
        print(
            f"{job.name}: {result['status']} after {result['seconds']} s",
            dict(result.get("counts", ())) or "",
            flush=True,
        )
    return int(any(result["status"] != "passed" for result in report.contents["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
