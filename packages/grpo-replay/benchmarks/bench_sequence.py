"""The bytes that one pass saves for backward, in one process and on each of two sequence-parallel ranks.

SmolLM2-135M's shape with LoRA, on one group: a prompt of 127 tokens, and 8 completions of 32.
"""

import argparse
import os
import subprocess
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import HardwareSettings, PolicySettings
from elbowroom.grpo_replay.model.hardware import choose_hardware
from elbowroom.grpo_replay.model.policy import Policy
from elbowroom.grpo_replay.types import Completion, Group, Prompt

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def saved_bytes(layers):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, num_hidden_layers=layers, **SHAPE))
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    config = GRPOConfig(sequence_parallel=True, use_cpu=True)
    hardware = choose_hardware(HardwareSettings.of(config))
    policy, storages = Policy(model, PolicySettings.of(config), hardware), {}
    completions = tuple(Completion(tuple(range(n, n + 32)), (0.0,) * 32, 0.0, False) for n in range(8))

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        policy.scoring([Group(Prompt({}, tuple(range(127))), completions, 0)], training=True),
    ):
        weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
        return hardware.ranks.gather(sum(each.nbytes() for address, each in storages.items() if address not in weights))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    found = saved_bytes(parser.parse_args().layers)
    if "RANK" in os.environ:
        print(*found)
        return
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    split = subprocess.check_output([sys.executable, "-m", *torchrun, "--local-addr=127.0.0.1", *sys.argv], text=True)
    shares = ", ".join(f"{int(each) / found[0]:.1%}" for each in split.split()[:2])
    print(f"One process saves {found[0] / 2**20:.0f} MiB, and the two ranks {shares} of that. Target: 60% each")


if __name__ == "__main__":
    main()
