"""An FP8 linear layer beside a dense one, and beside dequantizing the whole weight in plain torch first.

On a CPU the dense layer is float32. On a GPU it is bfloat16, and dequantizing is also set against a plain copy.
"""

import argparse

import torch
import torch.nn.functional as F

from elbowroom.fp8_kernels import dequantize_fp8, fp8_linear, quantize_fp8
from side_by_side import add_common_options, dequantize_in_torch, describe_machine, median_seconds

BLOCKS = ((128, 128), (1, 32))
# Times the dense layer's speed, by rows.
TARGETS = {"cpu": {1: 2.0, 16: 2.0, 512: 1.0}, "cuda": {1: 1.5, 16: 1.5, 512: None}}
BANDWIDTH_TARGET = 0.85


def compare_products(layers, block, rows, options):
    x = torch.randn(rows, options.width, device=options.device, dtype=layers[0][0].dtype)
    rivals = {
        "dense": lambda weight, codes, scales: F.linear(x, weight),
        "dequantize first": lambda weight, codes, scales: F.linear(x, dequantize_in_torch(codes, scales, x.dtype)),
        "elbowroom": lambda weight, codes, scales: fp8_linear(x, codes, scales, block_size=block),
    }
    if options.device == "cuda":
        rivals["FP8 input"] = lambda weight, codes, scales: fp8_linear(
            x, codes, scales, block_size=block, quantize_input=True
        )
    seconds = over_layers(rivals, layers, options)
    target = TARGETS[options.device][rows]
    print(
        f"{rows:4} rows: " + ", ".join(f"{name} {value * 1e3:.3f} ms" for name, value in seconds.items()),
        f"-> {seconds['dense'] / seconds['elbowroom']:.2f} times dense" + (f" (target: {target})" if target else ""),
        flush=True,
    )


def compare_bandwidth(layers, block, options):
    rivals = {
        "copy": lambda weight, codes, scales: weight.clone(),
        "dequantize": lambda weight, codes, scales: dequantize_fp8(codes, scales, weight.dtype, block_size=block),
    }
    seconds, (weight, codes, scales) = over_layers(rivals, layers, options), layers[0]
    copy, ours = (
        2 * weight.nbytes / seconds["copy"],
        (weight.nbytes + codes.nbytes + scales.nbytes) / seconds["dequantize"],
    )
    target = f" (target: {BANDWIDTH_TARGET:.0%})" if options.device == "cuda" else ""
    print(f"dequantize: {ours / 1e9:.1f} GB/s, {ours / copy:.0%} of a copy's{target}")


def over_layers(rivals, layers, options):
    """Seconds for one layer. Several take turns, so that none is read from a cache, as in a real model."""

    def each_layer(function):
        def run():
            for layer in layers:
                function(*layer)

        return run

    seconds = median_seconds({name: each_layer(function) for name, function in rivals.items()}, options, graphs=True)
    return {name: value / len(layers) for name, value in seconds.items()}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=8)
    options = parser.parse_args()
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    weights = [
        torch.randn(options.width, options.width, device=options.device, dtype=dtype) for _ in range(options.layers)
    ]
    for block in BLOCKS:
        print(f"{options.width}x{options.width} in blocks of {block[0]}x{block[1]}")
        layers = [(weight, *quantize_fp8(weight, block)) for weight in weights]
        for rows in TARGETS[options.device]:
            compare_products(layers, block, rows, options)
        compare_bandwidth(layers, block, options)
    print(describe_machine(options))


if __name__ == "__main__":
    main()
