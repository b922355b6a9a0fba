"""Measure the overhead of each wrapper on a step that fits: SmolLM2-135M's shape in float32, forward and backward.

The time of a step varies by more than 1%. So besides the total times, which are measured in turns, this prints the time
that each wrapper spends outside forward and backward. The budget acts inside them, so its cost is measured by repeating
the step's allocations.
"""

import argparse
import contextlib
import importlib.util
import statistics
import time
import timeit

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from elbowroom.memory_utils import MicroBatcher, find_executable_batch_size, memory_budget, track_memory

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


class Step:
    def __init__(self, model, ids):
        self.model, self.batch, self.seconds = model, {"input_ids": ids, "labels": ids}, 0.0

    @contextlib.contextmanager
    def timed(self):
        started = time.perf_counter()
        yield
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - started

    def loss(self, micro_batch):
        with self.timed():
            return self.model(**micro_batch).loss

    def run(self, batch_size=None):
        self.loss(self.batch).backward()

    def inside(self, make_context):
        with make_context():
            self.run()


def allocation_seconds(sizes):
    return min(
        timeit.repeat(lambda: [torch.empty(size, dtype=torch.uint8).shape for size in sizes], number=1, repeat=9)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    config = LlamaConfig(vocab_size=options.vocabulary, num_hidden_layers=options.layers, **SMOLLM2)
    config.tie_word_embeddings = True
    with torch.device(options.device):
        step = Step(model := LlamaForCausalLM(config), torch.randint(options.vocabulary, (2, options.tokens)))
    batcher = MicroBatcher(model, weight="tokens")
    ways = {
        "plain": step.run,
        "find_executable_batch_size": find_executable_batch_size(step.run),
        "MicroBatcher": lambda: batcher.backward(step.batch, step.loss),
        "track_memory": lambda: step.inside(lambda: track_memory(options.device)),
    }
    if importlib.util.find_spec("accelerate"):
        ways["accelerate's decorator"] = importlib.import_module("accelerate.utils").find_executable_batch_size(
            step.run
        )

    total, outside, backward = {name: [] for name in ways}, {name: [] for name in ways}, torch.Tensor.backward
    torch.Tensor.backward = step.timed()(backward)
    try:
        for _ in range(options.rounds + 1):
            for name, way in ways.items():
                model.zero_grad()
                step.seconds, started = 0.0, time.perf_counter()
                way()
                total[name].append(time.perf_counter() - started)
                outside[name].append(total[name][-1] - step.seconds)
    finally:
        torch.Tensor.backward = backward
    plain = statistics.median(total["plain"][1:])
    for name in ways:
        added = statistics.median(outside[name][1:])
        print(
            f"{name:28} {statistics.median(total[name][1:]):.3f} s, of which {added * 1e3:.2f} ms ({added / plain:.2%})"
        )

    if options.device == "cpu":
        with torch.profiler.profile(profile_memory=True) as profile:
            step.run()
        events = profile.profiler.kineto_results.events()
        sizes = [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]
        bare = allocation_seconds(sizes)
        with memory_budget("16GiB", "cpu"):
            added = allocation_seconds(sizes) - bare
        print(f"{'memory_budget':28} {len(sizes)} allocations take {added * 1e3:.2f} ms more ({added / plain:.2%})")


if __name__ == "__main__":
    main()
