"""`load_streamed` with a cold cache, beside the disk's own rate, and its peak RSS. Linux only.

The checkpoints have SmolLM2-135M's widths in float32, and as many layers as make them `--sizes` times its size. Each is
run in a process of its own, with the same budget.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from elbowroom.offload_weights import load_streamed, streaming_handle

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
MIB, SHARD_BYTES = 2**20, 2**29


def write_checkpoint(folder, layers, vocabulary):
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, tie_word_embeddings=True, **SMOLLM2)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in LlamaForCausalLM(config).named_parameters()}
    places, shard = {}, {}
    for number, (name, shape) in enumerate(shapes.items(), 1):
        shard[name] = torch.empty(shape).uniform_(-0.03, 0.03)
        if number == len(shapes) or sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            save_file(shard, folder / f"{number}.safetensors")
            places, shard = places | dict.fromkeys(shard, f"{number}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return sum(shape.numel() * 4 for shape in shapes.values())


def forget(folder):
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(folder, threads=4, step=2**22):
    """Direct reads of the same files, into huge pages, on several threads."""

    def read(path, first):
        buffer = mmap.mmap(-1, step, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:  # noqa: PTH123
            places = range(first * step, path.stat().st_size, threads * step)
            return sum(os.preadv(file.fileno(), [buffer], place) for place in places)

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        jobs = [pool.submit(read, path, first) for path in folder.glob("*.safetensors") for first in range(threads)]
    return sum(job.result() for job in jobs) / (time.perf_counter() - started)


def status(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def run_empty(folder):
    """The same modules and operations, with one layer's weights shared by all, and a small vocabulary."""
    config = LlamaConfig.from_pretrained(folder, vocab_size=8, bos_token_id=1, eos_token_id=1)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    shared = torch.zeros(max(tensor.numel() for tensor in model.parameters()))
    tensors = {name: shared[: tensor.numel()].view(tensor.shape) for name, tensor in model.named_parameters()}
    model = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=tensors)
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long))
    return status("VmHWM") - shared.nbytes


def run_streamed(folder, budget, rounds):
    model, ids = load_streamed(folder, budget=budget), torch.zeros(1, 1, dtype=torch.long)
    stats, rates = streaming_handle(model).stats, []
    with torch.no_grad():
        for _ in range(3):
            started = time.perf_counter()
            model(ids)
        warm = stats.streamed_bytes / (time.perf_counter() - started)
        for _ in range(rounds):
            forget(folder)
            stats.reset()
            started = time.perf_counter()
            model(ids)
            rates.append(stats.loaded_bytes / (time.perf_counter() - started))
        return rates, warm, status("VmHWM")


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--budget", type=int, default=134_515_008, help="a quarter of SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default="/var/tmp")
    options = parser.parse_args()
    for size in options.sizes:
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            folder, layers = Path(name), max(round(38 * size) - 8, 1)  # The embedding is as large as 8 layers.
            total = write_checkpoint(folder, layers, options.vocabulary)
            forget(folder)
            disk = [disk_rate(folder) for _ in range(options.rounds)]
            empty = alone(run_empty, folder)
            rates, warm, peak = alone(run_streamed, folder, options.budget, options.rounds)
        rate, disk = statistics.median(rates), statistics.median(disk)
        print(
            f"{total / MIB:.0f} MiB: one token reads {rate / 1e6:.0f} MB/s, {rate / disk:.0%} of the disk's "
            f"{disk / 1e6:.0f}, and {warm / 1e6:.0f} with a warm cache. "
            f"Peak RSS is {(peak - empty) / MIB:.0f} MiB over an empty model's {empty / MIB:.0f}, "
            f"with a budget of {options.budget / MIB:.0f}"
        )
    print("Targets: 80% of the disk's rate, and RSS within the budget")


if __name__ == "__main__":
    main()
