"""SmolLM2-135M in float32 on a CPU, with a warm cache: resident, streamed, and under accelerate's `disk_offload`.

The models take their turns in one process, so that a slow spell of the machine falls on all. Weights are random, which
changes neither time nor memory.
"""

import argparse
import copy
import importlib.util
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from elbowroom.offload_weights import load_streamed, stream_weights

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def forward(model, ids):
    with torch.no_grad():
        return model(ids).logits


def lora_step(model, ids):
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def compare(title, run, models, tokens, rounds, vocabulary):
    ids, seconds = torch.randint(vocabulary, (1, tokens)), {name: [] for name in models}
    expected = run(models["resident"], ids)
    for name, model in models.items():  # This also warms them up.
        assert torch.equal(run(model, ids), expected), f"{name} gives other values"
    for _ in range(rounds):
        for name, model in models.items():
            started = time.perf_counter()
            run(model, ids)
            seconds[name].append(time.perf_counter() - started)

    def ratio(name, other):
        return statistics.median(a / b for a, b in zip(seconds[name], seconds[other], strict=True))

    print(title)
    for name, times in seconds.items():
        line = f"  {name:22} {statistics.median(times) * 1e3:8.1f} ms, {ratio(name, 'resident'):.2f} times resident"
        print(
            line + (f", {ratio('accelerate', name):.2f} times as fast as accelerate" if "accelerate" in models else "")
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--share", type=float, default=0.25, help="the budget, as a share of the weights")
    parser.add_argument("--folder", default="/var/tmp")
    options = parser.parse_args()

    shape = {"vocab_size": options.vocabulary, "num_hidden_layers": options.layers, "tie_word_embeddings": True}
    resident = LlamaForCausalLM(LlamaConfig(**shape, **SMOLLM2)).bfloat16().eval()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        resident.save_pretrained(Path(folder, "bf16"))
        resident = LlamaForCausalLM.from_pretrained(Path(folder, "bf16"), dtype=torch.float32)
        budget = int(sum(parameter.nbytes for parameter in resident.parameters()) * options.share)
        models = {"resident": resident, "streamed": copy.deepcopy(resident)}
        stream_weights(models["streamed"], budget=budget, offload_dir=folder)
        models["cast from bf16 shards"] = load_streamed(Path(folder, "bf16"), budget=budget, dtype=torch.float32)
        peers = {}
        if importlib.util.find_spec("accelerate"):
            from accelerate import disk_offload

            peers["accelerate"] = disk_offload(copy.deepcopy(resident), Path(folder, "peer"), torch.device("cpu"))
        else:
            print("accelerate is not installed, so it is not compared.")

        compare("One token", forward, models | peers, 1, 4 * options.rounds, options.vocabulary)
        compare(f"{options.tokens} tokens", forward, models | peers, options.tokens, options.rounds, options.vocabulary)
        for name, model in models.items():
            torch.manual_seed(0)
            models[name] = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        compare("A LoRA step", lora_step, models, options.tokens, options.rounds, options.vocabulary)
    print("Targets for streamed: one token 3 times as fast as accelerate, and the others 1.10 times resident")


if __name__ == "__main__":
    main()
