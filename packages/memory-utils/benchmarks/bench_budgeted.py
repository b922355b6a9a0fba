"""TRL's SFT and DPO trainers within a budget, beside the same trainers with none. Linux only.

peers   SmolLM2-360M-Instruct in float32 with LoRA, on batches of 4 x 512 tokens, each run in a process of its own
mixes   mixes of trainer, model, adapter, shape and budget, drawn at random from a seed
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
WORDS = ["the", "river", "ran", "past", "a", "small", "house"]
BUDGETS = {"SFT": "1.25GiB", "DPO": "1.5GiB"}


def run_here(kind, model, lora, rows, tokens, budget, steps, options):
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    from elbowroom.memory_utils import budgeted, track_memory

    rng, ends = random.Random(0), []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    lengths = {"text": tokens} if kind == "SFT" else {"prompt": tokens // 4, "chosen": tokens, "rejected": tokens}
    data = Dataset.from_list(
        [
            {name: "".join(f" {word}" for word in rng.choices(WORDS, k=count)) for name, count in lengths.items()}
            for _ in range(rows * steps)
        ]
    )
    trainer_class = getattr(trl, f"{kind}Trainer")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, track_memory("cpu") as report:
        # TRL's default of bf16 would be emulated on most CPUs, and hundreds of times slower.
        args = getattr(trl, f"{kind}Config")(
            folder,
            max_length=tokens,
            per_device_train_batch_size=rows,
            max_steps=steps,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            **options,
        )
        trainer = (budgeted(trainer_class, budget) if budget else trainer_class)(
            model=model,
            args=args,
            train_dataset=data,
            eval_dataset=data.select(range(rows)),
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
            callbacks=[Clock()],
        )
        trainer.train()
        trainer.evaluate()
    return {
        "seconds": [end - start for start, end in pairwise(ends)],
        "peak": report.host.peak,
        "losses": [log["loss"] for log in trainer.state.log_history if "loss" in log],
        "savings": getattr(trainer, "memory_savings", ""),
    }


def run(*job):
    done = subprocess.run([sys.executable, __file__, "--job", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        print(f"{job}: failed: {done.stderr.strip().splitlines()[-3:]}", flush=True)
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    seconds, losses = (
        ", ".join(f"{value:{form}}" for value in found[name]) for name, form in (("seconds", ".1f"), ("losses", ".5f"))
    )
    print(
        f"{job}: peak {found['peak'] / 2**30:.3f} GiB; seconds {seconds}; losses {losses}. {found['savings']}",
        flush=True,
    )
    return found


def peers(options):
    for kind in options.trainers:
        ours, theirs = (
            run(kind, options.model, True, 4, options.tokens, budget, options.steps, {})
            for budget in (options.budget or BUDGETS[kind], None)
        )
        if not (ours and theirs):
            sys.exit(1)
        ratio = statistics.median(ours["seconds"][1:]) / statistics.median(theirs["seconds"][1:])
        print(f"{kind}: {ratio:.2f} times TRL's time, in {ours['peak'] / theirs['peak']:.1%} of its memory")


def draw_mix(seed, steps):
    rng = random.Random(seed)
    kind, model, lora = rng.choice(list(BUDGETS)), rng.choice([SMALL, SMALL, MEDIUM]), rng.random() < 0.5
    # All weights need room for the head and two gradients of it, and DPO for its reference's head too.
    least = 1150 + (0 if lora else (2 + (kind == "DPO")) * (110 if model == SMALL else 180)) + 100 * (model == MEDIUM)
    budget, options = (
        int(least * rng.choice([1, 1.1, 1.3, 1.7, 2.5])) * 2**20,
        {"gradient_accumulation_steps": rng.choice([1, 1, 2])},
    )
    return kind, model, lora, rng.choice([1, 2, 4]), rng.choice([16, 64, 128]), budget, steps, options


def mixes(options):
    jobs = [draw_mix(seed, options.steps) for seed in options.seeds]
    with ThreadPoolExecutor(options.at_once) as pool:
        found = list(pool.map(lambda job: run(*job), jobs))
    fullest = max(result["peak"] / job[5] for job, result in zip(jobs, found, strict=True) if result)
    print(f"Of {len(found)}, {found.count(None)} failed. The fullest had {fullest:.1%} of its budget.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["peers", "mixes"], default="peers")
    parser.add_argument("--steps", type=int, default=4, help="of which the first is not timed")
    parser.add_argument("--trainers", nargs="+", choices=BUDGETS, default=list(BUDGETS), help="beside their peers")
    parser.add_argument("--model", default=MEDIUM, help="beside the peers")
    parser.add_argument("--tokens", type=int, default=512, help="in a sequence, beside the peers")
    parser.add_argument("--budget", help="in place of the usual ones, beside the peers")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 112), help="of the mixes")
    parser.add_argument("--at-once", type=int, default=1, help="mixes. With more, their times mean nothing")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(run_here(*json.loads(options.job))))
    else:
        {"peers": peers, "mixes": mixes}[options.what](options)


if __name__ == "__main__":
    main()
