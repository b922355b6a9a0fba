"""A bf16 backbone of Llama 3 8B's widths on a GPU: resident, streamed from pinned memory, and under accelerate.

One token shows the rate of the copies, and many show how well compute hides them. Weights are random.
"""

import argparse
import copy
import importlib.util
import statistics
import time

import torch
from transformers import LlamaConfig, LlamaModel

from elbowroom.offload_weights import stream_weights


def seconds(runs, device, rounds):
    """The median for each of `runs`, which take turns."""
    times = {name: [] for name in runs}
    for _ in range(rounds + 2):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(measured[2:]) for name, measured in times.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4096, 32768])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device, width, on_gpu = options.device, options.width, options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        return print("There is no GPU, so nothing was measured.")

    heads = {"num_attention_heads": width // 128, "num_key_value_heads": max(width // 512, 1)}
    config = LlamaConfig(
        vocab_size=1024, hidden_size=width, intermediate_size=width * 7 // 2, num_hidden_layers=options.layers, **heads
    )
    with device:
        resident = LlamaModel._from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32).eval()
    models = {"resident": resident, "streamed": copy.deepcopy(resident)}
    stats = stream_weights(
        models["streamed"], budget=sum(parameter.nbytes for parameter in resident.parameters()) // 4
    ).stats
    if importlib.util.find_spec("accelerate"):
        from accelerate import cpu_offload

        models["accelerate"] = cpu_offload(copy.deepcopy(resident).cpu(), device)
    else:
        print("accelerate is not installed, so it is not compared.")

    host = torch.empty(width * width * 16, dtype=torch.uint8, pin_memory=on_gpu)
    target = torch.empty_like(host, device=device)
    rate = host.nbytes / seconds({"copy": lambda: target.copy_(host, non_blocking=True)}, device, 10)["copy"]
    print(f"{torch.cuda.get_device_name(device) if on_gpu else 'CPU'}: host to device {rate / 1e9:.1f} GB/s")
    for tokens in options.tokens:
        ids = torch.randint(1024, (-(-tokens // 4096), min(tokens, 4096)), device=device)
        runs = {name: lambda model=model, ids=ids: model(ids, use_cache=False)[0] for name, model in models.items()}
        assert torch.equal(runs["streamed"](), runs["resident"]()), "the values differ"
        times = seconds(runs, device, options.rounds)
        print(
            f"{tokens} tokens: {', '.join(f'{name} {t * 1e3:.1f} ms' for name, t in times.items())}. Streamed is "
            f"{times['streamed'] / times['resident']:.2f} times resident, at "
            f"{stats.streamed_bytes / times['streamed'] / rate:.0%} of that rate"
        )
    return print("Targets: 85% of the rate for one token, and 1.10 times resident once compute outlasts the copies")


if __name__ == "__main__":
    main()
