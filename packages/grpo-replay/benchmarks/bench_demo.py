"""The demo on five seeds, from a cold process: its time, its held-out accuracy and its reward."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = Path(sys.executable).with_name("elbowroom-grpo")
WINDOW = 5  # steps at each end of the run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20, 25))
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            run = subprocess.run(
                [COMMAND, "demo", "--output-dir", folder, "--seed", str(seed)], capture_output=True, text=True
            )
            seconds = time.perf_counter() - started
            if run.returncode:
                sys.exit(run.stderr)
            rewards = [json.loads(line)["reward"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        before, after = re.findall(r"training: (\d+%) of \d+ questions \((\d+%)", run.stdout)
        print(
            f"seed {seed}: {seconds:.0f} s, accuracy {before[0]} to {after[0]}, right word at any length "
            f"{before[1]} to {after[1]}, reward {statistics.fmean(rewards[:WINDOW]):.2f} to "
            f"{statistics.fmean(rewards[-WINDOW:]):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
