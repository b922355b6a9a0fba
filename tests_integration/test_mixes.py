"""Every pair of the features, each held to the same set-up without the savers. As a script, it is one of two ranks."""

import subprocess
import sys
from itertools import combinations

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

import critic_runs
import grpo_runs
from elbowroom.grpo_replay import AsyncGRPOTrainer, GRPOConfig, GRPOTrainer
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead

FEATURES = ("fp8", "stream", "offload", "checkpoint", "pieces", "lora", "critic", "reference", "async", "ranks")
# With a critic it is a plain loop, and otherwise the GRPO trainer. Each saver also runs alone, to show its own saving.
MIXES = [
    "stream lora",
    "offload lora",
    "checkpoint lora",
    "pieces lora",
    "stream offload lora fp8 async",
    "stream offload checkpoint lora reference async",
    "stream offload checkpoint pieces lora fp8 async reference",
    "offload checkpoint reference",
    "offload pieces async",
    "critic offload checkpoint reference",
    "critic stream offload checkpoint lora reference",
    "critic stream offload checkpoint pieces lora fp8 reference",
]
ON_TWO_RANKS = [
    "stream offload checkpoint pieces lora fp8 async reference",
    "stream offload checkpoint pieces lora fp8 split",
    "offload checkpoint pieces fsdp reference",
    "critic stream offload checkpoint pieces lora fp8 reference",
]


def check(folder, mix, device):
    names = mix.split()
    (critic_runs if "critic" in names else grpo_runs).check(folder, names, device)


def test_every_pair_is_run_but_the_one_that_is_refused():
    runs = [set(mix.split()) for mix in MIXES] + [{*mix.split(), "ranks"} for mix in ON_TWO_RANKS]
    missing = [pair for pair in combinations(FEATURES, 2) if not any(set(pair) <= run for run in runs)]
    assert missing == [("critic", "async")]


@pytest.mark.parametrize("mix", MIXES)
def test_savers_save_memory_and_change_no_result(folder, device, mix):
    check(folder, mix, device)


def test_on_two_ranks(folder, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, __file__, folder, device], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("kind", [GRPOTrainer, AsyncGRPOTrainer])
def test_a_value_head_is_refused_by_grpo(folder, kind):
    with pytest.raises(ValueError, match="cannot train a value head"):
        kind(AutoModelForCausalLMWithValueHead.from_pretrained(folder), lambda **_: [])


@pytest.mark.parametrize(
    ("options", "has_adapter", "message"),
    [
        ({"weight_budget": "1MiB", "optim": "adafactor"}, False, "`weight_budget` streams only frozen weights"),
        ({"fp8": True}, False, "`fp8` weights cannot be trained"),
        ({"fp8": True, "4-bit": True}, True, "`fp8` and 4-bit quantization"),
        ({"weight_budget": "1MiB", "4-bit": True}, True, "`weight_budget` streams plain or FP8 weights"),
        ({"fsdp": True, "4-bit": True}, True, "`fsdp` cannot be used with quantized"),
        ({"fsdp": True, "weight_budget": 0}, True, "`fsdp` cannot be used with `weight_budget`"),
        ({"fsdp": True, "memory_budget": "9GiB"}, True, "`fsdp` cannot be used with `memory_budget`"),
        ({"fsdp": True, "fp8": True}, True, "`fsdp` cannot be used with `fp8`"),
        ({"fsdp": True, "async_grpo": True}, True, "`fsdp` cannot be used with `async_grpo`"),
        ({"sequence_parallel": True, "async_grpo": True}, True, "`sequence_parallel` and `async_grpo`"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_is_read(folder_without_weights, options, has_adapter, message):
    settings = {name: value for name, value in options.items() if name != "4-bit"}
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(
            folder_without_weights,
            lambda **_: [],
            GRPOConfig(**settings),
            quantization_config=BitsAndBytesConfig(load_in_4bit=True) if "4-bit" in options else None,
            peft_config=LoraConfig() if has_adapter else None,
        )


def test_a_package_that_is_missing_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "elbowroom.fp8_kernels", None)
    with pytest.raises(ValueError, match=r"`fp8` needs elbowroom-fp8-kernels.*pip install ./packages/fp8-kernels"):
        GRPOTrainer(folder, lambda **_: [], GRPOConfig(fp8=True), peft_config=LoraConfig())


if __name__ == "__main__":
    for each in ON_TWO_RANKS:  # the first GRPO run joins the ranks
        check(sys.argv[1], each, sys.argv[2])
