"""Run every `cuda` test and the GPU benchmarks from a bare checkout, offline, within 8 minutes.

It needs only torch, triton, transformers, peft, safetensors and pytest. It goes on after a failure, and writes the
card, the versions and every result to one JSON file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SECONDS = 460
# Each benchmark, with its options on a GPU, and at toy size on a CPU.
BENCHMARKS = {
    "fp8-kernels/linear": ("", "--width 128 --layers 1"),
    "fp8-kernels/mlp": ("", "--width 128 --tokens 8"),
    "offload-weights/gpu": ("--layers 6 --rounds 3", "--device cpu --width 128 --layers 2 --tokens 4 --rounds 1"),
    "offload-activations/gpu": ("--layers 6 --steps 2", "--device cpu --width 128 --layers 1 --tokens 8 --steps 1"),
    "grpo-replay/budget": ("large --device cuda --layers 4 --budgets 3GiB", "large --layers 1 --width 128 --fp8"),
    "memory-utils/overhead": ("--device cuda --rounds 5", "--layers 1 --vocabulary 64 --tokens 4 --rounds 1"),
}


def jobs(is_toy):
    """Each with the share of the time left that it may take."""
    workers = ["--numprocesses=6"] if find_spec("xdist") else []
    tests = ["--collect-only", "packages/memory-utils"] if is_toy else workers
    yield "tests", ["-m", "pytest", "-q", "--tb=short", "-m", "cuda and not hub", *tests], 0.45
    for index, (name, options) in enumerate(BENCHMARKS.items()):
        package, stem = name.split("/")
        script = f"packages/{package}/benchmarks/bench_{stem}.py"
        yield name, [script, *options[is_toy].split()], min(2 / (len(BENCHMARKS) - index), 1)


def run(arguments, seconds):
    sources = os.pathsep.join(map(str, sorted(ROOT.glob("packages/*/src"))))
    environment = os.environ | {"PYTHONPATH": sources, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    started = time.monotonic()
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = f"{process.communicate()[0]}\nStopped after {seconds:.0f} s."
    return {"status": process.returncode, "seconds": round(time.monotonic() - started, 1), "output": output[-40000:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("cuda-report.json"))
    parser.add_argument("--toy", action="store_true", help="run the same commands at toy size, with no GPU")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    import torch

    if not (options.toy or torch.cuda.is_available()):
        return "There is no GPU here, so nothing was run."
    libraries = ("torch", "triton", "transformers", "peft", "accelerate", "trl")
    report = {
        "card": "none: a toy run" if options.toy else torch.cuda.get_device_name(),
        "versions": {name: metadata.version(name) if find_spec(name) else "not installed" for name in libraries},
        "results": {},
    }
    for name, arguments, share in jobs(options.toy):
        report["results"][name] = result = run(arguments, max(share * (deadline - time.monotonic()), 1))
        options.output.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{name}: {'failed' if result['status'] else 'done'} in {result['seconds']} s", flush=True)
    return int(any(result["status"] for result in report["results"].values()))


if __name__ == "__main__":
    sys.exit(main())
