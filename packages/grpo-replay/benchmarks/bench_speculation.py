"""Rollout on streamed weights, with and without speculation, in the same weight budget.

SmolLM2-360M-Instruct in float32 with LoRA samples 16 completions of chat prompts at temperature 1. The planner is told
that the link has `--rate`. With `--slow` it really is held to that, by a simulation: loads take turns on one link, may
run ahead of their use as they would from a disk, and a use waits for its load.
"""

import argparse
import contextlib
import tempfile
import time
from unittest import mock

import torch
from peft import LoraConfig

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.offload_weights.tiers import cpu

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a short story about a robot who learns to paint.",
    "A train travels 120 km in 1.5 hours. How far does it go in 4 hours at that speed? Show your work.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
]
RUNS = {"plain": {"speculative_tokens": 0}, "planner": {}}


@contextlib.contextmanager
def slow_link(rate):
    start, finish, free_at = cpu.CpuTier.start, cpu._CpuLoad.finish, [0.0]

    def queued(tier, source, first, stop):
        load = start(tier, source, first, stop)
        load.arrival = free_at[0] = max(free_at[0], time.perf_counter()) + source.stored_bytes(first, stop) / rate
        return load

    def awaited(load):
        time.sleep(max(load.arrival - time.perf_counter(), 0))
        return finish(load)

    with (
        mock.patch.object(cpu.CpuTier, "start", queued),
        mock.patch.object(cpu.CpuTier, "prefetch_bytes", lambda _, free: max(free, cpu._PREFETCH_BYTES)),
        mock.patch.object(cpu._CpuLoad, "finish", awaited),
    ):
        yield


def rollout(flags, **options):
    """Time a trainer's first rollout, which includes making the draft. Return its completions and its figures."""
    with tempfile.TemporaryDirectory() as folder:
        options |= {"max_completion_length": flags.tokens, "model_init_kwargs": {"dtype": torch.float32}}
        config = GRPOConfig(folder, use_cpu=True, weight_budget=flags.budget, per_device_train_batch_size=16, **options)
        rows = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
        lora = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        with mock.patch("elbowroom.grpo_replay.trainer.inputs.measure_link", return_value=flags.rate):
            trainer = GRPOTrainer(MODEL, lambda prompts, **_: [0] * len(prompts), config, rows, peft_config=lora)
    collector, memory = trainer._collector, trainer._memory
    for name, weight in trainer.model.named_parameters():  # The adapter is live, as after some training.
        if "lora_B" in name:
            weight.data.normal_(std=0.002)
    prompts, before = list(map(collector.codec.encode, rows)), memory.meter.totals()
    with slow_link(flags.rate) if flags.slow else contextlib.nullcontext():
        share = collector.sample(prompts, 16 // len(rows), flags.seed, trainer.state)
    metrics, draft = memory.meter.metrics_since(before), collector.runner.engine.draft_model
    stats, head = memory.meter._handles[0].stats, collector.policy.head_copy
    held = stats.resident_bytes + stats.window_bytes + sum(part.nbytes for part in (draft, head) if part is not None)
    completions = [completion.token_ids for completion in share.completions]
    tokens = sum(map(len, completions))
    figures = {"seconds": share.rollout_seconds, "MB a token": metrics["link/rollout_bytes"] / tokens / 1e6}
    figures |= {"tokens a sweep": metrics["rollout/tokens_per_sweep"], "tokens": tokens, "MiB held": held / 2**20}
    return completions, figures | {"draft bits": memory.strategy.draft_bits or 0}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--budget", default="414MiB")
    parser.add_argument("--rate", type=float, default=200e6, help="in bytes a second")
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS)
    flags, results = parser.parse_args(), {}
    for name in flags.runs:
        results[name] = _, figures = rollout(flags, **RUNS[name])
        print(f"{name}:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
    if len(results) == len(RUNS):
        (plain, before), (drafted, after) = results["plain"], results["planner"]
        print(
            f"{sum(a == b for a, b in zip(plain, drafted, strict=True))} of {len(plain)} completions are the same. "
            f"Speculation takes {after['MB a token'] / before['MB a token']:.1%} of the bytes for each token, and is "
            f"{before['seconds'] / after['seconds']:.2f} times as fast{' (simulated)' if flags.slow else ''}."
        )


if __name__ == "__main__":
    main()
