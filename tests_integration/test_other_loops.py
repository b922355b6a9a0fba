"""The packages inside a plain loop, transformers' Trainer and TRL's SFTTrainer."""

import contextlib

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from elbowroom.fp8_kernels import allow_fp8_training, quantize_model
from elbowroom.memory_utils import MicroBatcher, find_executable_batch_size
from elbowroom.offload_activations import OffloadActivations
from elbowroom.offload_weights import stream_weights
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead, create_reference_model

IDS = torch.arange(96).view(6, 16) % 37 + 3


def adapted(folder, device, is_fp8):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    if is_fp8:
        quantize_model(model)
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("pieces", [False, True])
def test_a_value_head_and_its_reference_in_a_plain_loop(folder, device, is_fp8, pieces):
    def step(saves):
        model = AutoModelForCausalLMWithValueHead.from_pretrained(
            adapted(folder, device, is_fp8), summary_dropout_prob=0
        )
        handle, manager = saves and stream_weights(model, budget="700KiB"), OffloadActivations(device_budget=2**14)
        reference = create_reference_model(model, num_shared_layers=1)
        if saves:
            model.train().gradient_checkpointing_enable()

        def loss(ids):
            logits, _, values = model(ids, use_cache=False)
            return (values - 1).square().mean() + (logits * reference(ids)[0]).mean()

        with manager if saves else contextlib.nullcontext():
            MicroBatcher(model, max_size=2 if saves and pieces else None).backward(IDS.to(device), loss)
        if saves:
            assert manager.stats.offloaded_bytes
            assert handle.stats.peak_bytes <= handle.stats.budget_bytes < handle.stats.streamed_bytes
            assert sum(hasattr(each, "is_streamed") for each in reference.parameters()) > 10
        return [each.grad for each in trained(model)]

    tolerance = {"rtol": 1e-3, "atol": 1e-5} if pieces or device == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(step(True), step(False), **tolerance)


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_in_a_trainer(folder, tmp_path, library):
    tool, datasets = pytest.importorskip(library), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})

    def train(batch_size, saves):
        if batch_size > 3:
            raise torch.OutOfMemoryError
        model, manager = adapted(folder, "cpu", True), OffloadActivations(device_budget=2**14)
        handle = saves and stream_weights(model, budget="700KiB")
        kind, settings = (
            (tool.SFTTrainer, tool.SFTConfig) if library == "trl" else (tool.Trainer, tool.TrainingArguments)
        )
        options = {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
        with allow_fp8_training(), manager if saves else contextlib.nullcontext():
            kind(
                model, args=settings(tmp_path, per_device_train_batch_size=batch_size, **options), train_dataset=rows
            ).train()
        assert not saves or (handle.stats.loaded_bytes and manager.stats.offloaded_bytes)
        return trained(model)

    torch.testing.assert_close(find_executable_batch_size(train, 4)(True), train(3, False), rtol=0, atol=0)
