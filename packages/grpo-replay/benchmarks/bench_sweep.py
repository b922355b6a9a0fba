"""A 14B shape in bf16 within 16 GiB on a GPU: the time of a draft's step, and of a sweep of the streamed weights.

The weights are random, and say nothing of how many tokens would be accepted. So the two times stand apart, and no
speed-up is worked out from them. The checkpoint takes 28 GB of disk.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.inference.runner import ModelRunner
from elbowroom.grpo_replay.inference.speculation.draft_model import DraftModel
from random_models import write_random_model

QWEN3_14B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "num_attention_heads": 40}
QWEN3_14B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
TOY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 8}
TOY |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 64}
PARTS = {
    "making the copy": (DraftModel, "refresh"),
    "a draft's step": (ModelRunner, "decode"),
    "a sweep": (ModelRunner, "verify"),
}


def timed(function, seconds):
    def run(*arguments):
        torch.cuda.synchronize()
        started, result = time.perf_counter(), function(*arguments)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        return result

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="16GiB")
    parser.add_argument("--layers", type=int, help="in place of all")
    parser.add_argument("--draft", type=int, default=8, help="tokens")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--completion", type=int, default=24, help="tokens")
    parser.add_argument("--toy", action="store_true")
    flags, seconds = parser.parse_args(), defaultdict(list)
    shape = (TOY if flags.toy else QWEN3_14B) | ({"num_hidden_layers": flags.layers} if flags.layers else {})
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_random_model(Path(folder), "qwen3", shape)
        options = {"max_completion_length": flags.completion, "speculative_tokens": flags.draft, "max_steps": 1}
        options |= {"weight_budget": "200KiB"} if flags.toy else {"memory_budget": flags.budget}
        config = GRPOConfig(
            f"{folder}/run", per_device_train_batch_size=16, save_strategy="no", logging_steps=1, **options
        )
        trainer = GRPOTrainer(
            folder,
            lambda prompts, **_: [index % 8 for index in range(len(prompts))],
            config,
            [{"prompt": f"{token} " * flags.prompt} for token in (5, 6)],
            peft_config=LoraConfig(r=16, target_modules="all-linear"),
        )
        for name, (owner, method) in PARTS.items():
            mock.patch.object(owner, method, timed(getattr(owner, method), seconds[name])).start()
        trainer.train()
        mock.patch.stopall()
    log, strategy = trainer.state.log_history[0], trainer._memory.strategy
    print(torch.cuda.get_device_name())
    print(f"The draft has {strategy.draft_bytes / 2**30:.2f} GiB, in {strategy.draft_bits} bits")
    for name, times in seconds.items():
        print(
            f"{name}: {1000 * statistics.median(times):.1f} ms, the median of {len(times)}"
            if times
            else f"{name}: none"
        )
    for phase in ("rollout", "update"):
        print(f"Over the link in the {phase}: {log[f'link/{phase}_bytes'] / 1e9:.1f} GB")
    print(f"Peak reserved: {torch.cuda.max_memory_reserved() / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
