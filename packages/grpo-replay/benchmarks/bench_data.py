"""What the size of the data costs: the smallest budget, and the time to the first step. Linux only.

rows    1,000, 200,000 and 2,000,000 rows, as JSONL, CSV and a memory-mapped `datasets` data set
odd     a 100 MB CSV file in 900 MiB, and a 5 MB prompt in 1 GiB

Each start is `elbowroom-grpo train` on SmolLM2-135M-Instruct, or the same from Python for the data set, in a process
of its own. The time runs from the start of that process to the end of its first step.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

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


def write_data(folder, data_format, count):
    if data_format != "datasets":
        return write_rows(folder / f"{count}.{data_format}", questions(count))
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_generator(questions, gen_kwargs={"count": count}, cache_dir=str(folder / "datasets"))
    rows.save_to_disk(folder / str(count))
    return folder / str(count)


def train(data, budget, output):
    """Return the message if the run is refused."""
    from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer, rewards
    from elbowroom.grpo_replay.cli.main import main

    if not Path(data).is_dir():
        run = {"model": MODEL, "dataset": data, "reward_funcs": ["numeric_answer"], "lora_r": 16}
        path = Path(output, "run.yaml")
        path.write_text(json.dumps(run | OPTIONS | {"memory_budget": budget, "output_dir": output}))
        with contextlib.redirect_stderr(io.StringIO()) as messages:
            return messages.getvalue() if main(["train", str(path)]) else None

    from datasets import load_from_disk
    from peft import LoraConfig

    config, adapter = GRPOConfig(output, memory_budget=budget, **OPTIONS), LoraConfig(r=16, target_modules="all-linear")
    try:
        GRPOTrainer(MODEL, rewards.numeric_answer, config, load_from_disk(data), peft_config=adapter).train()
    except ValueError as refusal:
        return str(refusal)
    return None


def start_here(data, budget):
    """Take one step. For the "smallest" budget, a first try is refused, and names it."""
    from transformers import DefaultFlowCallback

    ends, on_step_end = [], DefaultFlowCallback.on_step_end

    def note_end(*arguments, **options):
        ends.append(time.time())
        return on_step_end(*arguments, **options)

    with tempfile.TemporaryDirectory() as output, patch.object(DefaultFlowCallback, "on_step_end", note_end):
        if budget == "smallest":
            budget = re.search(r"would do is ([\d.]+.iB)", train(data, "1MiB", output))[1]
        refusal = train(data, budget, output)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return {"budget": budget, "peak": peak, "ended": ends[0] if ends else time.time(), "refusal": refusal}


def start(data, budget, cache):
    from huggingface_hub.constants import HF_HOME

    environment, began = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}, time.time()
    printed = subprocess.check_output([sys.executable, __file__, "--job", str(data), budget], env=environment)
    result = json.loads(printed.splitlines()[-1])
    return result | {"seconds": result["ended"] - began}


def rows(options, folder):
    print("| Data | Rows | Smallest budget | Peak RSS, MiB | First start, s | Second start, s |")
    for data_format, count in itertools.product(options.formats, options.rows):
        data = write_data(folder, data_format, count)
        first = start(data, "smallest", folder / "cache")
        second = start(data, "1GiB", folder / "cache")
        if refusal := first["refusal"] or second["refusal"]:
            sys.exit(refusal)
        figures = first["budget"], f"{first['peak']:.0f}", f"{first['seconds']:.1f}", f"{second['seconds']:.1f}"
        print(f"| {data_format} | {count:,} | {' | '.join(figures)} |", flush=True)


def odd(_, folder):
    long_row = {"prompt": "word " * 10**6, "answer": "1"}
    for name, data, budget in (
        ("100 MB of CSV", write_rows(folder / "large.csv", questions(1_100_000)), "900MiB"),
        ("A 5 MB prompt", write_rows(folder / "long.jsonl", [*questions(9), long_row]), "1GiB"),
    ):
        result = start(data, budget, folder / "cache")
        print(f"{name} in {budget}: {result['seconds']:.1f} s, peak {result['peak']:.0f} MiB.", result["refusal"] or "")


def main():
    commands = {command.__name__: command for command in (rows, odd)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=commands, default="rows")
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 200_000, 2_000_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(start_here(*options.job)))
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        commands[options.what](options, Path(folder))


if __name__ == "__main__":
    main()
