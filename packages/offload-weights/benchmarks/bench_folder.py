"""Writing, reading and verifying an offload folder of many small tensors, beside accelerate."""

import argparse
import importlib
import importlib.util
import tempfile
import time

import torch

from elbowroom import offload_weights


def measure(tool, tensors):
    """Microseconds for each tensor."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        steps = {
            "write": lambda: tool.offload_state_dict(folder, tensors),
            "read": lambda: dict(tool.OffloadedWeightsLoader(save_folder=folder)),
        }
        if hasattr(tool, "verify_offload_folder"):
            steps["verify"] = lambda: tool.verify_offload_folder(folder)
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            yield f"{name} {(time.perf_counter() - started) / len(tensors) * 1e6:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000, 100_000])
    tools = {"elbowroom": offload_weights}
    if importlib.util.find_spec("accelerate"):
        tools["accelerate"] = importlib.import_module("accelerate.utils.offload")
    for count in parser.parse_args().counts:
        tensors = {f"layers.{number}.weight": torch.randn(4, 4) for number in range(count)}
        for name, tool in tools.items():
            print(f"{count} tensors, {name}, µs each: {', '.join(measure(tool, tensors))}", flush=True)


if __name__ == "__main__":
    main()
