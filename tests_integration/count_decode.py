"""What a decoded token costs on the simulated device: launches from the host, kernels in the graph, and waits.

Run it as `python -m simulated_cuda --shapes-only python tests_integration/count_decode.py`. It prints JSON.
"""

import argparse
import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import simulated_cuda
from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import HardwareSettings, PolicySettings
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.sampler import Sampling
from elbowroom.grpo_replay.model.hardware import choose_hardware
from elbowroom.grpo_replay.model.policy import Policy

QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True}


def make_policy(model_type):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **QWEN3_1_7B), dtype=torch.bfloat16)
    model, config = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")), GRPOConfig()
    return Policy(model, PolicySettings.of(config), choose_hardware(HardwareSettings.of(config)))


def per_token(policy, graphs):
    """Return the launches and the waits of each further token, for 16 rows."""
    totals = []
    for tokens in (16, 48):
        engine = LocalEngine(policy, Sampling(frozenset(), tokens))
        assert engine._graph_stream is not None
        engine._graph_stream = engine._graph_stream if graphs else None
        with simulated_cuda.counting() as counts:
            engine.generate([[5, 6, 7, 8, 9], [9, 8, 7]], 8, seed=0)
        totals.append((counts.kernel.total(), counts.wait.total()))
    return [(long - short) / 32 for short, long in zip(*totals, strict=True)]


def memory(policy, tokens):
    """Return the peak GiB, allocated and reserved, of a rollout of 32 rows."""
    engine = LocalEngine(policy, Sampling(frozenset(), tokens))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    engine.generate([[n] * 128 for n in range(4)], 8, seed=0)
    return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-type", default="qwen2", help="qwen3 has two more norms in each layer")
    parser.add_argument("--tokens", type=int, default=2048, help="of each row, for the memory")
    options = parser.parse_args()
    policy = make_policy(options.model_type)
    # An eager step launches the kernels that a graph holds, and two copies for its inputs and results.
    figures = *per_token(policy, graphs=True), per_token(policy, graphs=False)[0], *memory(policy, options.tokens)
    print(json.dumps(dict(zip(("launches", "waits", "kernels", "allocated", "reserved"), figures, strict=True))))
