"""A SwiGLU MLP with LoRA on FP8 weights, forward and backward: fused, through peft alone, and axolotl's way.

axolotl fuses the same steps, and dequantizes each whole weight in plain torch, in forward and again in backward. So its
way is measured as our fused function with that dequantization. Its own kernel is timed too, where it is installed.
"""

import argparse
import copy
from importlib.util import find_spec
from unittest import mock

import peft
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from elbowroom.fp8_kernels import fuse_lora, quantize_model
from elbowroom.fp8_kernels.lora.projection import Projection
from side_by_side import add_common_options, dequantize_in_torch, describe_machine, median_seconds

GPU_TARGET = 1.2


def whole_weight_product(projection, x, bias, transpose):
    weight = dequantize_in_torch(*projection.tensors[:2], x.dtype)
    return F.linear(x, weight if transpose else weight.T, bias)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_options(parser)
    parser.add_argument("--width", type=int, help="default: Llama 3 8B's 4096 on a GPU, and 1024 on a CPU")
    parser.add_argument("--tokens", type=int, help="default: 2048 on a GPU, and 512 on a CPU")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    width, tokens = options.width or (4096 if on_gpu else 1024), options.tokens or (2048 if on_gpu else 512)
    dtype = torch.bfloat16 if on_gpu else torch.float32

    with torch.device(options.device):
        mlp = LlamaMLP(LlamaConfig(hidden_size=width, intermediate_size=width * 7 // 2)).to(dtype)
        x, upstream = (torch.randn(1, tokens, width, dtype=dtype) for _ in range(2))
    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    plain = peft.inject_adapter_in_model(lora, quantize_model(mlp, block_size=(128, 128)))
    fused = copy.deepcopy(plain)
    assert fuse_lora(fused).mlps

    def step(forward):
        forward(x.detach().requires_grad_()).backward(upstream)

    def axolotls_way():
        with mock.patch.object(Projection, "_base", whole_weight_product):
            step(fused)

    rivals = {"elbowroom": lambda: step(fused), "peft, unfused": lambda: step(plain), "axolotl's way": axolotls_way}
    if on_gpu and find_spec("axolotl"):
        from axolotl.kernels.lora import apply_lora_mlp_swiglu

        rivals["axolotl"] = lambda: step(lambda x: apply_lora_mlp_swiglu(plain, x, inplace=False))
    else:
        print("axolotl itself: not compared, as it needs a GPU and to be installed")

    seconds = median_seconds(rivals, options)
    print(f"{tokens} tokens, widths {width} and {width * 7 // 2}, rank 16")
    for name, value in seconds.items():
        print(f"{name:14} {value * 1e3:9.2f} ms")
    peer = min(value for name, value in seconds.items() if name.startswith("axolotl"))
    print(f"{peer / seconds['elbowroom']:.2f} times axolotl's way (target on a GPU: {GPU_TARGET})")
    print(describe_machine(options))


if __name__ == "__main__":
    main()
