"""A training step of SmolLM2-135M's backbone on a CPU: plain, offloaded, checkpointed, and both.

Each setting has a process of its own, for its RSS. They take their steps in turns, so that a slow spell of the machine
falls on all. Weights are random, which changes neither time nor memory.
"""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import sys
import time

SETTINGS = {"plain": (False, False), "offloaded": (True, False), "checkpointed": (False, True), "both": (True, True)}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
TIME_TARGET, HELD_TARGET = 1.10, 0.10
MIB = 2**20


def serve(setting, options, pipe):
    import torch
    from transformers import LlamaConfig, LlamaModel

    from elbowroom.offload_activations import OffloadActivations

    offloads, checkpoints = SETTINGS[setting]
    torch.manual_seed(0)
    model = LlamaModel(LlamaConfig(vocab_size=49152, num_hidden_layers=options.layers, **SMOLLM2)).train()
    if checkpoints:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    ids = torch.randint(49152, (options.rows, options.tokens))
    manager = OffloadActivations(offload_dir=options.offload_dir) if offloads else contextlib.nullcontext()

    while pipe.recv():
        started = time.perf_counter()
        with manager:
            loss = model(ids, use_cache=False).last_hidden_state.square().mean()
        loss.backward()
        seconds = time.perf_counter() - started
        fingerprint = model.layers[0].mlp.up_proj.weight.grad.double().sum().item()
        model.zero_grad()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send(
            {"seconds": seconds, "peak": peak, "fingerprint": fingerprint, **(vars(manager.stats) if offloads else {})}
        )
        if offloads:
            manager.stats.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--offload-dir")
    options = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for setting in options.settings:
        pipes[setting], theirs = context.Pipe()
        context.Process(target=serve, args=(setting, options, theirs), daemon=True).start()
        theirs.close()
    steps = {setting: [] for setting in pipes}
    for _ in range(options.steps):
        for setting, pipe in pipes.items():
            pipe.send(True)
            steps[setting].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    report(steps)


def report(steps):
    assert len({step["fingerprint"] for records in steps.values() for step in records}) == 1, "the gradients differ"
    for setting, records in steps.items():
        timed = records[1:] or records  # The first step is a warm-up.
        line = f"{setting:12} {statistics.median(step['seconds'] for step in timed):6.2f} s"
        if "plain" in steps:
            ratios = [ours["seconds"] / plain["seconds"] for ours, plain in zip(records, steps["plain"], strict=True)]
            line += f", {statistics.median(ratios[1:] or ratios):.3f} times plain"
        print(f"{line}, peak RSS {records[0]['peak'] / 1e9:.2f} GB at first, {records[-1]['peak'] / 1e9:.2f} at last")
        if "kept_bytes" in (last := records[-1]):
            saved = last["offloaded_bytes"] + last["kept_bytes"]
            held, waited = (
                max(s["peak_resident_bytes"] for s in records),
                statistics.median(s["wait_seconds"] for s in timed),
            )
            print(
                f"{'':12} saved {saved / MIB:.0f} MiB and {last['deduplicated_bytes'] / MIB:.0f} again, held at most "
                f"{held / MIB:.0f} ({held / saved:.1%}), waited {waited:.2f} s"
            )
    print(f"Targets for offloaded: {TIME_TARGET:.2f} times plain, holding {HELD_TARGET:.0%}")


if __name__ == "__main__":
    main()
