"""What the size of the data costs: the smallest budget, and the time to the first step. Linux only.

rows    1,000, 200,000 and 2,000,000 rows, as JSONL, CSV and a memory-mapped `datasets` data set
odd     a 100 MB CSV file in 900 MiB, and a 5 MB prompt in 1 GiB

Each start is `elbowroom-grpo train` on SmolLM2-135M-Instruct, or the same from Python for the data set, in a process
of its own. The time runs from the start of that process to the end of its first step.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
OPTIONS |= {"gradient_accumulation_steps": 1, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
FORMATS = ["jsonl", "csv", "datasets"]


def questions(count):
    rng = random.Random(0)
    for _ in range(count):
        a, b = rng.randrange(1000), rng.randrange(1000)
        prompt = f"A shop has {a} apples, and {b} more are delivered. How many apples does it have now?"
        yield {"prompt": prompt, "answer": str(a + b)}


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def write_data(folder, kind, count):
    if kind != "datasets":
        return write_rows(folder / f"{count}.{kind}", questions(count))
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_generator(questions, gen_kwargs={"count": count}, cache_dir=str(folder / "datasets"))
    rows.save_to_disk(folder / str(count))
    return folder / str(count)


def train_here(data, budget, output):
    """Take a step, and print when it ended and the process's peak RSS."""
    import resource
    from unittest.mock import patch

    from transformers import DefaultFlowCallback

    from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer, rewards
    from elbowroom.grpo_replay.cli.main import main

    ends, on_step_end = [], DefaultFlowCallback.on_step_end

    def note_end(*arguments, **options):
        ends.append(time.time())
        return on_step_end(*arguments, **options)

    with patch.object(DefaultFlowCallback, "on_step_end", note_end):
        if Path(data).is_dir():
            from datasets import load_from_disk
            from peft import LoraConfig

            config = GRPOConfig(output, memory_budget=budget, **OPTIONS)
            adapter = LoraConfig(r=16, target_modules="all-linear")
            GRPOTrainer(MODEL, rewards.numeric_answer(), config, load_from_disk(data), peft_config=adapter).train()
        else:
            run = {"model": MODEL, "dataset": data, "reward_funcs": ["numeric_answer"], "lora_r": 16}
            path = Path(output, "run.yaml")
            path.write_text(json.dumps(run | OPTIONS | {"memory_budget": budget, "output_dir": output}))
            if status := main(["train", str(path)]):
                sys.exit(status)
    print(json.dumps([ends[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def start(data, budget, cache):
    """The finished process, and the time at which it began."""
    with tempfile.TemporaryDirectory() as output:
        from huggingface_hub.constants import HF_HOME

        environment, began = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}, time.time()
        command = [sys.executable, __file__, "--job", str(data), budget, output]
        return subprocess.run(command, capture_output=True, text=True, env=environment), began


def first_step(data, budget, cache):
    """Seconds to the end of the first step, and the peak RSS in MiB."""
    done, began = start(data, budget, cache)
    if done.returncode:
        sys.exit(done.stderr)
    ended, peak = json.loads(done.stdout.splitlines()[-1])
    return ended - began, peak


def smallest_budget(data, cache):
    """In MiB, as the planner says when it refuses a smaller one."""
    number, unit = re.search(r"would do is ([\d.]+)(.)iB", start(data, "1MiB", cache)[0].stderr).groups()
    return float(number) * (1024 if unit == "G" else 1)


def rows(options, folder):
    print("| Data | Rows | Smallest budget, MiB | Peak RSS in it, MiB | First start, s | Second start, s |")
    for kind in options.formats:
        for count in options.rows:
            data, cache = write_data(folder, kind, count), folder / f"cache-{kind}-{count}"
            smallest = smallest_budget(data, cache / "other")  # Its cache is not the timed runs', which starts empty.
            (first, peak), (second, _) = (first_step(data, f"{smallest:.0f}MiB", cache) for _ in range(2))
            print(f"| {kind} | {count:,} | {smallest:.0f} | {peak:.0f} | {first:.1f} | {second:.1f} |", flush=True)


def odd(_, folder):
    table = write_rows(folder / "large.csv", questions(1_100_000))
    seconds, peak = first_step(table, "900MiB", folder / "cache")
    print(f"{table.stat().st_size / 1e6:.0f} MB of CSV in 900 MiB: {seconds:.1f} s, peak {peak:.0f} MiB")
    long = write_rows(folder / "long.jsonl", [*questions(9), {"prompt": "word " * 10**6, "answer": "1"}])
    done, began = start(long, "1GiB", folder / "cache")
    print(f"A 5 MB prompt in 1 GiB: exit status {done.returncode} in {time.time() - began:.1f} s. {done.stderr[-300:]}")


def main():
    commands = {command.__name__: command for command in (rows, odd)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=commands, default="rows")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 200_000, 2_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        train_here(*options.job)
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        commands[options.what](options, Path(folder))


if __name__ == "__main__":
    main()
