"""Perplexity before and after quantizing, for each block size, and how far the predictions move.

The texts need no download: the Apache licence, and prose and code from Python's standard library.
"""

import argparse
import copy
import inspect
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from elbowroom.fp8_kernels import quantize_model

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
BLOCKS = {"128x128": (128, 128), "64x64": (64, 64), "32x32": (32, 32), "a row": (1, 2**20)}
BLOCKS |= {f"1x{columns}": (1, columns) for columns in (128, 64, 32)}
WINDOW = 512
TEXTS = {
    "licence": " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()),
    "prose": " ".join((topics["execmodel"] + topics["objects"] + topics["exceptions"]).split()),
    "code": inspect.getsource(argparse.HelpFormatter),
}


def log_probabilities(model, window):
    return model(input_ids=window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


@torch.no_grad()
def compare(name, tokens):
    tokenizer, unquantized = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
    )
    windows = [
        (text, window)
        for text, content in TEXTS.items()
        for window in torch.tensor(tokenizer(content)["input_ids"][:tokens]).split(WINDOW)
    ]
    before, count = (
        [log_probabilities(unquantized, window) for _, window in windows],
        sum(len(w) - 1 for _, w in windows),
    )

    def measure(model):
        losses, divergence = {text: [] for text in TEXTS}, 0.0
        for (text, window), original in zip(windows, before, strict=True):
            logps = log_probabilities(model, window)
            losses[text].append(-logps.gather(1, window[1:, None]))
            divergence += (original.exp() * (original - logps)).sum().item()
        losses = {"all": [loss for values in losses.values() for loss in values]} | losses
        return {text: math.exp(torch.cat(values).mean()) for text, values in losses.items()}, divergence / count

    base, _ = measure(unquantized)
    print(f"{name}, {count} tokens: perplexity " + ", ".join(f"{text} {value:.3f}" for text, value in base.items()))
    for label, block in BLOCKS.items():
        perplexities, divergence = measure(quantize_model(copy.deepcopy(unquantized), block_size=block))
        changes = ", ".join(f"{text} {value / base[text] - 1:+.1%}" for text, value in perplexities.items())
        print(f"{label:8} perplexity {perplexities['all']:.3f} ({changes}), KL {divergence:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tokens", type=int, default=1536, help="from each text")
    options = parser.parse_args()
    for name in options.models:
        compare(name, options.tokens)


if __name__ == "__main__":
    main()
