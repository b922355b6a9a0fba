"""GRPO on all weights, with the optimiser, the gradients and the weights themselves below the device."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.memory import machine, runtime
from elbowroom.offload_weights import OffloadedOptimizer
from grpo_runs import run
from measures import command, mib, resident_bytes
from tiny_architectures import store_tiny

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="a CPU's budget needs it")
LEVELS = {
    "optimizer": {"offload_optimizer": True},
    "gradients": {"weight_budget": "1GiB"},
    "weights": {"weight_budget": "600KiB"},
}
ADAM = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_grad_norm": 0, "weight_decay": 0.1}


def weights_of(model):
    return {name: weight.detach().clone().cpu() for name, weight in model.named_parameters()}


def assert_same_weights(got, expected, device):
    # Adam divides by a gradient's size, so on a GPU the rounding of a tiny one can move a weight by a whole step.
    tolerance = {"rtol": 0, "atol": 0 if device == "cpu" else 2e-4}
    torch.testing.assert_close(weights_of(got), weights_of(expected), **tolerance)


def make(model, output, reward=None, **options):
    options = {"max_steps": 3, "num_generations": 4, "max_completion_length": 6, "use_cpu": True, **ADAM} | options
    config = GRPOConfig(output, disable_tqdm=True, log_completions=False, **options)
    reward = reward or (lambda completion_ids, **_: [ids[0] / 40 for ids in completion_ids])
    return GRPOTrainer(model, reward, config, [{"prompt": f"count {n}"} for n in range(8)])


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_trains_the_same_weights_and_holds_less(folder, device, level):
    options = ADAM | {"beta": 0.1, "gradient_accumulation_steps": 2}
    got, plain = run(folder, [], device, **options, **LEVELS[level]), run(folder, [], device, **options)
    assert_same_weights(got.trainer.model, plain.trainer.model, device)
    assert isinstance(got.trainer.optimizer, OffloadedOptimizer)
    size = resident_bytes(plain.trainer.model)
    assert resident_bytes(got.trainer._learner.reference._clone.model) < 0.4 * size
    assert (resident_bytes(got.trainer.model) < 0.2 * size) == (level == "weights")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_in_mixed_precision_a_gpu_holds_no_float32_matrix(folder):
    got, plain = (run(folder, [], "cuda", bf16=True, **options) for options in (LEVELS["gradients"], {}))
    torch.testing.assert_close(got.gradients[0], plain.gradients[0], rtol=1e-2, atol=1e-4)
    assert {weight.dtype for weight in got.trainer.model.parameters()} == {torch.float32}
    assert resident_bytes(got.trainer.model) < 0.05 * resident_bytes(plain.trainer.model)


def test_a_loaded_model_with_frozen_layers_and_a_moving_reference(folder, tmp_path):
    def trained(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model.model.layers[:2].requires_grad_(False)
        options |= {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "no"}
        (trainer := make(model, tmp_path, **options)).train()
        return trainer.model

    assert_same_weights(trained(**LEVELS["weights"]), trained(), "cpu")


def test_a_step_with_no_signal_still_decays_the_weights(folder, tmp_path):
    trainers = [
        make(folder, tmp_path, lambda prompts, **_: [1.0] * len(prompts), **own) for own in (LEVELS["weights"], {})
    ]
    before = weights_of(trainers[0].model)
    for trainer in trainers:
        trainer.train()
    assert_same_weights(trainers[0].model, trainers[1].model, "cpu")
    assert not torch.equal(weights_of(trainers[0].model)["lm_head.weight"], before["lm_head.weight"])


@pytest.mark.parametrize(("first", "second"), [("weights", "weights"), ("weights", None), (None, "optimizer")])
def test_a_checkpoint_resumes_at_any_level_and_the_source_is_not_written(folder, tmp_path, first, second):
    source = (folder / "model.safetensors").read_bytes()
    (whole := make(folder, tmp_path / "whole", save_steps=2, beta=0.1, **LEVELS.get(first, {}))).train()
    resumed = make(folder, tmp_path / "resumed", beta=0.1, **LEVELS.get(second, {}))
    resumed.train(tmp_path / "whole" / "checkpoint-2")
    assert_same_weights(resumed.model, whole.model, "cpu")
    resumed.save_model()
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "resumed"), whole.model, "cpu")
    assert (folder / "model.safetensors").read_bytes() == source


@pytest.mark.parametrize("family", ["mixtral", "gemma3", "qwen3_5", "gpt2"])
def test_other_families_train_and_save_the_same(folder, tmp_path, family):
    store_tiny(family, stored := tmp_path / "model")
    for name, options in (("streamed", {"weight_budget": "300KiB"}), ("plain", {})):
        (trainer := make(stored, tmp_path / name, max_steps=2, save_strategy="no", **options)).train()
        trainer.save_model()
    saved = (load_file(tmp_path / name / "model.safetensors") for name in ("streamed", "plain"))
    torch.testing.assert_close(*saved, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"weight_budget": "1MiB", "optim": "adafactor"},
            "With `optim='adafactor'`, `weight_budget` streams only frozen",
        ),
        ({"weight_budget": "1MiB", "offload_optimizer": False}, "With `offload_optimizer=False`"),
        ({"offload_optimizer": True, "optim": "adafactor"}, "is for torch's AdamW and SGD"),
        ({"memory_budget": "1MiB", "optim": "adafactor"}, "cannot leave the device. LoRA would need less"),
    ],
)
def test_what_cannot_leave_the_device_is_refused_by_name(folder_without_weights, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        make(folder_without_weights, tmp_path, **options)


def test_too_little_disk_is_refused_before_any_weight_is_read(folder_without_weights, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_disk", lambda _: 2**20)
    with pytest.raises(ValueError, match=r"needs \d+MiB of disk for what is offloaded, and 1MiB is free"):
        make(folder_without_weights, tmp_path, memory_budget="64GiB", offload_optimizer=True)


def test_a_disk_that_has_no_room_for_a_checkpoint_is_warned_of(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(runtime, "free_disk", lambda _: 2**20)
    make(folder, tmp_path, memory_budget="64GiB")
    assert re.search(r"A checkpoint takes 1\dMiB, and the disk of .* has 1MiB free", caplog.text)


@on_linux
def test_training_saving_and_resuming_stay_within_a_budget_below_the_optimisers_state(folder, tmp_path, device):
    shutil.copytree(folder, large := tmp_path / "large")
    config = transformers.AutoConfig.from_pretrained(folder, intermediate_size=2**14, num_hidden_layers=12)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(large)  # It has 291 MiB.
    (rows := tmp_path / "rows.jsonl").write_text((json.dumps({"prompt": "a"}) + "\n") * 4)
    flags = f"--model {large} --dataset {rows} --output-dir {tmp_path / 'out'} --use-cpu {device == 'cpu'} --beta 0.1"
    flags += " --reward length(target=2) --max-completion-length 2 --num-generations 2 --per-device-train-batch-size 2"
    budget = mib("would do is {}", command("plan", *flags.split(), "--memory-budget", "1MiB")) + 10
    assert budget < mib("peak +{}", command("plan", *flags.split())) - 800
    for more in ("--max-steps 1", "--max-steps 2 --resume-from-checkpoint"):
        printed = command("train", *flags.split(), *more.split(), "--memory-budget", f"{budget}MiB")
        assert mib("memory: {} measured", printed) <= budget
        assert "ran out of memory" not in printed
