"""Peak RSS and step time under `memory_budget`, beside the prediction. Each run has a process of its own. Linux only.

mixes     mixes of model, shape, options and budget, drawn at random from a seed
curve     SmolLM2-360M at bench_step's shape, over budgets and beside TRL, with a plot
rivals    the same, with the planner's choice beside others that are set by hand
large     a model of 7B shape with random weights, in 3 GiB. With --device cuda: of 32B shape in FP8, in 24 GiB
all       all weights of SmolLM2-360M in 1.5 GiB, beside no budget and with a cold page cache
all-large all weights of a model of Qwen3-1.7B's shape with random weights, in 4 GiB
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from random_models import QWEN3_1_7B, SEVEN_B, SMALL_SHAPES, THIRTY_TWO_B, write_random_model

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = [SMALL, MEDIUM, "distilbert/distilgpt2", *SMALL_SHAPES]
TRL_SHAPE = {"prompts": 2, "prompt": 128, "count": 8, "completion": 32}
OPTIONS = [{}, {}, {}, {"fp8": True}, {"lora": None}, {"lora": {"lora_dropout": 0.05}}, {"beta": 0.1}]
OPTIONS += [{"async_grpo": True}, {"lora": None}, {"lora": None, "beta": 0.1}, {"lora": None, "async_grpo": True}]
SLACKS = [1, 1.1, 1.3, 1.7, 2.5, 5]  # a budget, over the smallest that the planner takes
CURVE = ["1.25GiB", "1.5GiB", "2GiB", "2.5GiB", "4GiB"]
RIVALS = [
    {"activation_checkpointing": checkpoints, "offload_activations": offloads}
    for checkpoints, offloads in ((True, False), (False, True), (False, False))
]


def keep_page_cache_cold():
    """Write back and evict this process's offload files ten times a second, as a host with no spare memory would."""
    while True:
        time.sleep(0.1)
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if str(link.readlink()).endswith("(deleted)") and link.stat().st_size > 2**24:
                    os.fdatasync(int(link.name))
                    os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def run_here(model, shape, budget, extra, steps):
    """A `budget` that is a number is a multiple of the smallest."""
    from peft import LoraConfig
    from transformers import TrainerCallback

    from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy

    words, rng, ends = ["the", "river", "ran", "past", "a", "small", "house"], random.Random(0), []
    rows = [{"prompt": "".join(f" {word}" for word in rng.choices(words, k=shape["prompt"]))} for _ in range(16)]
    lora = extra.pop("lora", {})
    if extra.pop("cold", False):
        threading.Thread(target=keep_page_cache_cold, daemon=True).start()

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    def make(folder, budget):
        config = GRPOConfig(
            folder,
            memory_budget=budget,
            per_device_train_batch_size=shape["count"],
            gradient_accumulation_steps=shape["prompts"],
            num_generations=shape["count"],
            max_completion_length=shape["completion"],
            generation_kwargs={"min_new_tokens": shape["completion"]},
            max_steps=steps,
            disable_tqdm=True,
            **{"use_cpu": True} | extra,
        )
        return GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)(
            model,
            lambda prompts, **_: [float(index % shape["count"]) for index in range(len(prompts))],
            config,
            rows,
            peft_config=None if lora is None else LoraConfig(r=16, target_modules="all-linear", **lora),
            callbacks=[Clock()],
        )

    with tempfile.TemporaryDirectory() as folder:
        if isinstance(budget, int | float):
            try:
                make(folder, "1MiB")
            except ValueError as refusal:
                number, unit = re.search(r"would do is ([\d.]+)(.iB)", str(refusal)).groups()
                budget = f"{float(number) * budget:.3f}{unit}"
        (trainer := make(folder, budget)).train()
    seconds, plan = [end - start for start, end in pairwise(ends)][steps > 1 :], trainer._memory.plan
    if plan is None:
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return {"seconds": statistics.median(seconds), "peak": peak}
    peak, predicted = trainer._memory.budget.peaks().values()  # to the very end, with the checkpoint and the plot
    found = {"seconds": statistics.median(seconds), "peak": peak, "predicted": predicted, "budget": plan.budget}
    return found | {"choices": list(vars(plan.strategy).values()), "parts": plan.parts}


def run(model, shape, budget, extra, steps):
    job = json.dumps([str(model), shape, budget, extra, steps])
    done = subprocess.run([sys.executable, __file__, "--job", job], capture_output=True, text=True)
    title = f"{Path(model).name} {'/'.join(map(str, shape.values()))} {budget} {extra or ''}"
    if done.returncode:
        print(f"{title}: failed: {done.stderr.strip().splitlines()[-1:]}", flush=True)
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    if budget is None:
        print(f"{title}: {found['seconds']:.1f} s a step, peak {found['peak'] / 2**20:.0f} MiB", flush=True)
        return found
    print(
        f"{title}: {found['seconds']:.1f} s a step, peak {found['peak'] / 2**20:.0f} MiB, which is "
        f"{found['peak'] / found['budget']:.1%} of the budget and {found['peak'] / found['predicted']:.1%} of the "
        f"prediction. Chose {found['choices']}{', and shrank' * ('ran out of memory' in done.stderr)}\n   ",
        ", ".join(f"{name} {size >> 20}" for name, size in found["parts"].items() if size),
        flush=True,
    )
    return found


def draw_mix(seed, folder):
    rng = random.Random(seed)
    model, shape = MODELS[seed % len(MODELS)], {"prompts": rng.choice([1, 2, 3])}
    shape |= {"prompt": rng.choice([16, 64, 200, 500]), "count": rng.choice([2, 4, 8])}
    shape |= {"completion": rng.choice([4, 8, 24])}
    slack, extra = rng.choice(SLACKS), rng.choice(OPTIONS)
    if model == "mixtral" and extra.get("lora"):  # peft has no dropout for stacked experts
        extra = {}
    return folder / model if model in SMALL_SHAPES else model, shape, slack, extra


def mixes(options):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, ThreadPoolExecutor(options.at_once) as pool:
        for kind, shape in SMALL_SHAPES.items():
            write_random_model(Path(folder, kind), kind, shape)
        seeds = options.seeds or range(options.first_seed, options.first_seed + options.count)
        found = list(pool.map(lambda seed: run(*draw_mix(seed, Path(folder)), options.steps), seeds))
    shares = [each["peak"] / each["predicted"] for each in found if each]
    print(
        f"Of {len(found)}, {found.count(None)} failed. The fullest had "
        f"{max(each['peak'] / each['budget'] for each in found if each):.1%} of its budget. Peaks were "
        f"{min(shares):.1%} to {max(shares):.1%} of the prediction, and {sum(abs(s - 1) <= 0.15 for s in shares)} "
        "were within 15%."
    )


def rivals(options):
    for budget in options.budgets or ["1.25GiB", "2GiB"]:
        for extra in ({}, *RIVALS):
            run(MEDIUM, TRL_SHAPE, budget, extra, options.steps)


def curve(options):
    ours, theirs = [run(MEDIUM, TRL_SHAPE, budget, {}, options.steps) for budget in options.budgets or CURVE], {}
    for setting in options.peers:
        step = [sys.executable, Path(__file__).with_name("bench_step.py"), "--model", MEDIUM, "--only", setting]
        found = json.loads(subprocess.check_output([*step, "--steps", str(options.steps - 1)]).splitlines()[-1])
        theirs[setting] = found["peak_bytes"] / 2**30, statistics.median(found["seconds"])
        print("{}: {:.2f} GiB, {:.1f} s a step".format(setting, *theirs[setting]), flush=True)
    plot([(each["budget"] / 2**30, each["seconds"]) for each in ours if each], theirs, options.plot)


def plot(ours, theirs, path):
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.4, 3.4), layout="constrained")).subplots()
    axes.plot(*zip(*ours, strict=True), "o-", label="elbowroom, by its budget")
    for (setting, point), mark in zip(theirs.items(), "sD^", strict=False):
        axes.plot(*point, mark, color="C3", label=f"TRL 1.20, {setting.removeprefix('trl-').replace('-', ' ')}")
    axes.set(xlabel="GiB of RSS", ylabel="seconds a step", title="GRPO on SmolLM2-360M, two CPU cores")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def large(options):
    on_gpu, batch = options.device == "cuda", {"prompts": 1, "prompt": 16, "count": 2, "completion": 4}
    shape = dict(THIRTY_TWO_B if on_gpu else SEVEN_B)
    shape |= {"num_hidden_layers": options.layers} if options.layers else {}
    shape |= {"hidden_size": options.width, "intermediate_size": options.width} if options.width else {}
    (budget,) = options.budgets or ["24GiB" if on_gpu else "3GiB"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_random_model(Path(folder), "llama", shape)
        if run(folder, batch, budget, {"fp8": on_gpu or options.fp8, "use_cpu": not on_gpu}, options.steps) is None:
            sys.exit(1)


def all_weights(options):
    (budget,) = options.budgets or ["1.5GiB"]
    plain = run(MEDIUM, TRL_SHAPE, None, {"lora": None}, options.steps)
    for extra in ({}, {"cold": True}):
        if found := run(MEDIUM, TRL_SHAPE, budget, {"lora": None} | extra, options.steps):
            print(f"    That is {found['seconds'] / plain['seconds']:.2f} times the time of no budget.")


def all_weights_large(options):
    (budget,) = options.budgets or ["4GiB"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_random_model(
            Path(folder), "qwen3", QWEN3_1_7B | ({"num_hidden_layers": options.layers} if options.layers else {})
        )
        batch = {"prompts": 1, "prompt": 128, "count": 8, "completion": 32}
        if run(folder, batch, budget, {"lora": None}, options.steps) is None:
            sys.exit(1)


def main():
    commands = {command.__name__: command for command in (mixes, curve, rivals, large)}
    commands |= {"all": all_weights, "all-large": all_weights_large}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=commands, default="mixes")
    parser.add_argument("--steps", type=int, default=2, help="of which the first is not timed")
    parser.add_argument("--first-seed", type=int, default=400, help="of the mixes. Those below 400 tuned the planner")
    parser.add_argument("--count", type=int, default=21, help="of the mixes")
    parser.add_argument("--seeds", type=int, nargs="+", help="these mixes alone")
    parser.add_argument("--at-once", type=int, default=1, help="mixes. With more, their times mean nothing")
    parser.add_argument("--budgets", nargs="+", help="for all but the mixes")
    parser.add_argument("--layers", type=int, help="fewer, for the large model")
    parser.add_argument("--width", type=int, help="less, for the large model")
    parser.add_argument("--fp8", action="store_true", help="for the large model on a CPU too")
    parser.add_argument("--peers", nargs="*", default=["trl-2-batches", "trl-2-batches-checkpointing"])
    parser.add_argument("--plot", default="budget.png")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(run_here(*json.loads(options.job))))
    else:
        commands[options.what](options)


if __name__ == "__main__":
    main()
