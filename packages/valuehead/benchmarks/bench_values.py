"""Values for 4x512 tokens, and making a reference model, on SmolLM2-135M's shape in float32, beside TRL 0.24.

TRL 0.24 cannot be installed with a newer one, so pass the folder that it was installed into: `pip install --no-deps
--target FOLDER trl==0.24.0`. Times are taken in turns in one process. Each peak is the rise of RSS in a fresh process,
in which freed tensors leave at once. Linux only.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def ways(options):
    config = LlamaConfig(vocab_size=options.vocabulary, num_hidden_layers=options.layers, **SMOLLM2)
    config.tie_word_embeddings = True
    torch.manual_seed(0)
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(options.vocabulary, (4, options.tokens))
    tool, shared = importlib.import_module("elbowroom.valuehead"), options.layers * 2 // 3
    ours = tool.AutoModelForCausalLMWithValueHead.from_pretrained(model)
    values = {"bare backbone": lambda: model.model(ids, use_cache=False), "elbowroom": lambda: ours.compute_values(ids)}
    references = {"elbowroom's reference": lambda: tool.create_reference_model(ours, shared)}
    if options.trl:
        sys.path.insert(0, options.trl)
        trl = importlib.import_module("trl")
        theirs = trl.AutoModelForCausalLMWithValueHead.from_pretrained(model).eval()
        theirs.v_head.load_state_dict(ours.v_head.state_dict())
        values["TRL"] = lambda: theirs(ids, use_cache=False)[2]
        references["TRL's reference"] = lambda: trl.create_reference_model(theirs, shared)
    return values, references, ours


def status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(name))


@torch.no_grad()
def peak(options, name):
    values, references, model = ways(options)
    values["bare backbone"]()  # This allocates the libraries' buffers before measuring.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    (values | references)[name]()
    return status("VmHWM") - before, sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) / 2**20


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", help="the folder with TRL 0.24. Without it, TRL is not compared")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--times-only", action="store_true")
    options = parser.parse_args()
    values, references, _ = ways(options)
    first, seconds = {name: way() for name, way in values.items()}, {name: [] for name in values}
    assert torch.equal(first["elbowroom"], first.get("TRL", first["elbowroom"])), "TRL gives other values"
    for _ in range(options.rounds):
        for name, way in values.items():
            started = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - started)
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times, seconds["bare backbone"], strict=True))
        print(f"{name:22} {statistics.median(times):.2f} s, {ratio:.3f} times the backbone")

    if options.times_only:
        return
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"
    for name in values | references:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rise, unshared = pool.submit(peak, options, name).result()
        note = f", with {unshared:.0f} unshared" if name in references else ""
        print(f"{name:22} {rise:.0f} MiB at its peak{note}")


if __name__ == "__main__":
    main()
