"""A bf16 training step of a Llama backbone on a GPU, with and without checkpointing, beside TRL and `save_on_cpu`.

Each peer is also met at its own peak memory: ours then runs with the largest budget that peaks no higher.
"""

import argparse
import contextlib
import statistics
import time
from importlib.util import find_spec

import torch
from transformers import LlamaConfig, LlamaModel

from elbowroom.offload_activations import OffloadActivations

OVERHEAD_TARGET = 1.02


class Bench:
    def __init__(self, options):
        self._on_gpu, self._steps = options.device == "cuda", options.steps
        shape = {"hidden_size": options.width, "intermediate_size": options.width * 7 // 2}
        shape |= {"num_attention_heads": options.width // 128, "num_key_value_heads": max(options.width // 512, 1)}
        with torch.device(options.device):
            self.model = LlamaModel(LlamaConfig(vocab_size=1024, num_hidden_layers=options.layers, **shape)).train()
            self._ids = torch.randint(1024, (options.rows, options.tokens))
        self.model.to(torch.bfloat16 if self._on_gpu else torch.float32)
        self._step(contextlib.nullcontext())  # Gradients stay allocated from here on, so the peak leaves them out.

    def measure(self, manager, steps=None):
        """Seconds, their ratio to a plain step's just before, and the peak past weights and gradients.

        A card slows as it warms, so a baseline from earlier would not do.
        """
        self._step(manager)
        pairs = [(self._step(contextlib.nullcontext())[0], *self._step(manager)) for _ in range(steps or self._steps)]
        ratio = statistics.median(seconds / plain for plain, seconds, _ in pairs)
        return statistics.median(seconds for _, seconds, _ in pairs), ratio, max(peak for _, _, peak in pairs)

    def _step(self, manager):
        before = torch.cuda.memory_allocated() if self._on_gpu else 0
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        with manager:  # TRL's needs backward inside
            self.model(self._ids, use_cache=False).last_hidden_state.float().square().mean().backward()
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - started, torch.cuda.max_memory_allocated() - before if self._on_gpu else 0


def peers(model, device):
    yield "save_on_cpu", torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda")
    if device == "cuda" and find_spec("trl"):
        from trl.models.activation_offloading import get_act_offloading_ctx_manager

        yield "TRL", get_act_offloading_ctx_manager(model, warn_if_no_head=False)
    else:
        print("  TRL: not compared, as it needs a GPU and to be installed")


def matched(bench, peak, floor):
    """The largest budget tried at which ours peaks no higher than `peak`. `floor` is its peak with no budget."""
    budget = max(peak - floor, 0)
    while budget > 2**20 and bench.measure(OffloadActivations(device_budget=budget), 1)[2] > peak:
        budget //= 2
    return budget


def compare(bench, device):
    def show(name, manager):
        seconds, ratio, peak = bench.measure(manager)
        print(f"  {name:32} {seconds * 1e3:8.1f} ms, {ratio:.3f} times, peak {peak / 1e9:.2f} GB", flush=True)
        return peak

    show("no offloading", contextlib.nullcontext())
    show("elbowroom", OffloadActivations())
    floor = show("elbowroom, budget 0", OffloadActivations(device_budget=0))
    for name, manager in peers(bench.model, device):
        budget = matched(bench, show(name, manager), floor)
        show(f"elbowroom at {name}'s peak", OffloadActivations(device_budget=budget))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--width", type=int, default=4096, help="default: Llama 3 8B's")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Not measured: there is no GPU.")
        return

    bench = Bench(options)
    print("Without checkpointing")
    compare(bench, options.device)
    model = bench.model
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(
        {"use_reentrant": False}
    )
    print(f"With checkpointing (target: {OVERHEAD_TARGET} times)")
    compare(bench, options.device)
    print(f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}; torch {torch.__version__}")


if __name__ == "__main__":
    main()
