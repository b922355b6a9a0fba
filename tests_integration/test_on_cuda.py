"""What only the simulated device can show of the packages: plans, contexts, the driver's memory, and real sizes."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import bench_real_size
import learning_run
import simulated_cuda
from bench_real_size import Job
from checkpoints import SHAPES
from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy, GRPOTrainer
from grpo_runs import run
from measures import mib

MIB = 2**20
pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not simulated_cuda.is_active(), reason="needs the simulated device")]


@pytest.mark.parametrize("with_lora", [True, False], ids=["lora", "all weights"])
def test_grpo_learns_with_a_gpus_default_options(tmp_path, with_lora, caplog):
    with simulated_cuda.counting() as counts:
        trainer, rise = learning_run.train(tmp_path, SHAPES["toy"], with_lora)
    assert rise > learning_run.LEAST_RISE
    assert (str(trainer.model.device), trainer.model.dtype) == (
        "cuda:0",
        torch.bfloat16 if with_lora else torch.float32,
    )
    assert counts.attention.keys() == {"flash"}  # It takes only 16-bit tensors, so autocast was on.
    warnings = [record.getMessage() for record in caplog.records if record.name.startswith("elbowroom")]
    assert not [
        text for text in warnings if "cut off at the length limit" not in text
    ]  # The task never rewards ending.


@pytest.mark.parametrize("options", [{}, {"share_prompts": False}, {"async_grpo": True}], ids=str)
def test_prompts_of_many_lengths_build_no_cudnn_plan(folder, tmp_path, options):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.bfloat16)
    config = GRPOConfig(tmp_path, max_steps=3, max_completion_length=3, save_strategy="no", **options)
    kind = GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)
    with simulated_cuda.counting() as ours:
        kind(folder, judge, config, [{"prompt": "a" * length} for length in (5, 9, 14)]).train()
    with simulated_cuda.counting() as stock:
        judge(torch.full((1, 77 + len(str(options))), 5, device="cuda"))
    assert (ours.plan, stock.plan) == ({}, {"forward": 1, "backward": 1})
    assert ours.attention.keys() <= {"flash", "efficient"}


@pytest.mark.parametrize("nvml", ["lists the process", "has other process ids", "is missing"])
def test_the_peak_is_what_the_process_holds_on_the_card(folder, tmp_path, monkeypatch, nvml):
    if nvml == "is missing":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    elif nvml == "has other process ids":
        others = [SimpleNamespace(pid=os.getpid() + 1, usedGpuMemory=1)]
        monkeypatch.setattr("pynvml.nvmlDeviceGetComputeRunningProcesses", lambda _: others)
    else:  # Another process on the card shows in the driver's figure alone.
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40 * 2**30, 80 * 2**30))
    config = GRPOConfig(tmp_path, memory_budget="8GiB", max_steps=1, max_completion_length=2, save_strategy="no")
    trainer = GRPOTrainer(folder, lambda prompts, **_: list(range(len(prompts))), config, [{"prompt": "a"}])
    with simulated_cuda.context_of(1234 * MIB):
        peak = trainer.train().metrics["memory/peak_bytes"]
    assert peak == torch.cuda.max_memory_reserved() + 1234 * MIB


def test_a_context_that_is_larger_than_usual_comes_out_of_the_budget(folder):
    class NotesTheLimit(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            self.limit = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]

    with simulated_cuda.context_of(2048 * MIB):
        with pytest.raises(ValueError, match="would do is") as refusal:
            run(folder, ["lora"], "cuda", memory_budget="2GiB")
        held = torch.cuda.memory_allocated() / MIB  # What earlier tests left on the device counts too.
        assert 2048 < mib("would do is {}", str(refusal.value)) - held < 3072
        run(folder, ["lora"], "cuda", [noted := NotesTheLimit()], memory_budget="5GiB", max_steps=1)
    assert noted.limit == pytest.approx(3072 * MIB)


def test_offloading_on_the_second_card_opens_no_context_on_the_first(tmp_path):
    code = f"""
import torch, simulated_cuda
from elbowroom.offload_activations import OffloadActivations
from elbowroom.offload_weights import stream_weights
torch.cuda.set_device(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)), torch.nn.Tanh())
handle = stream_weights(model, budget="600KiB", device="cuda:1", offload_dir={str(tmp_path)!r})
with OffloadActivations(device_budget=0, host_budget=0, offload_dir={str(tmp_path)!r}) as manager:
    loss = model(torch.ones(64, 256, device="cuda", requires_grad=True)).tanh().square().sum()
loss.backward()
assert handle.stats.loaded_bytes and manager.stats.offloaded_bytes
print(simulated_cuda.open_contexts())
"""
    environment = simulated_cuda.environment(devices=2)
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "[1]\n"


@pytest.mark.parametrize(
    "job",
    [
        Job("1.5B", "all", "smallest", 2048, 4, 1),
        Job("7B", "lora", "smallest", 1024, 2, 1),
        Job("32B", "lora", "79GiB", 1024, 4, 1),
    ],
    ids=str,
)
def test_at_real_size_the_plan_is_within_a_tenth_and_its_budget_runs(job):
    found = bench_real_size.run(job)
    assert "allocated" in found, found["output"]
    assert found["predicted"] == pytest.approx(found["allocated"], rel=0.1)
    assert not found["shrank"]


def test_a_decoded_token_costs_the_host_next_to_nothing():
    command = [sys.executable, str(Path(__file__).with_name("count_decode.py"))]
    found = json.loads(subprocess.check_output(command, env=simulated_cuda.environment(shapes_only=True)))
    assert (found["launches"] <= 10, found["kernels"] <= 1100, found["waits"] <= 1 / 8) == (True,) * 3, found
    assert found["reserved"] <= 1.1 * found["allocated"]


@pytest.mark.usefixtures("triton_attention")
def test_a_step_through_the_triton_kernels_equals_one_through_the_models_own_attention(folder):
    options = {"max_steps": 1, "max_completion_length": 3, "per_device_train_batch_size": 4}
    with simulated_cuda.counting() as counts:
        got = run(folder, ["lora", "checkpoint"], "cuda", **options)
    assert {"triton.join_parts", "triton.attend_backward_keys"} <= counts.kernel.keys()
    plain = run(folder, ["lora"], "cuda", share_prompts=False, **options)
    torch.testing.assert_close(got.gradients, plain.gradients, atol=1e-5, rtol=1e-3)
