"""The packages inside transformers' Trainer and TRL's SFTTrainer. `critic_runs` has them in a plain loop."""

import contextlib

import pytest
import torch

from critic_runs import IDS, backbone
from elbowroom.fp8_kernels import allow_fp8_training
from elbowroom.memory_utils import find_executable_batch_size
from elbowroom.offload_activations import OffloadActivations
from elbowroom.offload_weights import stream_weights


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_in_a_trainer(folder, tmp_path, library, device):
    tool, datasets = pytest.importorskip(library), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": IDS.tolist(), "labels": IDS.tolist()})

    def train(batch_size, saves):
        if batch_size > 3:
            raise torch.OutOfMemoryError
        model, manager = backbone(folder, ["lora", "fp8"], device), OffloadActivations(device_budget=2**14)
        handle = saves and stream_weights(model, budget="700KiB")
        kind, settings = (
            (tool.SFTTrainer, tool.SFTConfig) if library == "trl" else (tool.Trainer, tool.TrainingArguments)
        )
        options = {"max_steps": 2, "use_cpu": device == "cpu", "bf16": False, "report_to": [], "save_strategy": "no"}
        with allow_fp8_training():
            args = settings(tmp_path, per_device_train_batch_size=batch_size, **options)
            trainer = kind(model, args=args, train_dataset=rows)
        if saves and library == "trl":  # as the manual says
            trainer.maybe_activation_offload_context = manager
        with manager if saves and library != "trl" else contextlib.nullcontext():
            trainer.train()
        assert not saves or (handle.stats.loaded_bytes and manager.stats.offloaded_bytes)
        return [each for each in model.parameters() if each.requires_grad]

    tolerance = {"rtol": 0, "atol": 0 if device == "cpu" else 1e-4}
    torch.testing.assert_close(find_executable_batch_size(train, 4)(True), train(3, False), **tolerance)
