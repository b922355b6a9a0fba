"""Models with a vision tower, trained on text."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

SAMPLES = Path(__file__).parent / "samples" / "multimodal"
KINDS = ["qwen3_5", "gemma3"]


def lora(targets=("q_proj", "v_proj"), **options):
    return peft.LoraConfig(r=2, target_modules=targets if isinstance(targets, str) else list(targets), **options)


def tower_keys(keys):
    return [key for key in keys if "visual" in key or "vision_tower" in key]


@pytest.mark.parametrize("kind", KINDS)
def test_an_sft_adapter_is_where_training_starts(
    make_multimodal, make_trainer, as_if_trained, logits_of, tmp_path, kind
):
    published = make_multimodal(kind, tmp_path / "base")
    (sft := as_if_trained(peft.get_peft_model(published(), lora("all-linear")))).save_pretrained(tmp_path / "sft")
    trainer = make_trainer(tmp_path / "sft")
    assert_close(logits_of(trainer.model), logits_of(sft))
    trainer.train()
    trainer.save_model()
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("sft", "run"))
    assert tower_keys(before)
    assert_close({key: after[key] for key in tower_keys(before)}, {key: before[key] for key in tower_keys(before)})


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"], r".*\.(q_proj|qkv)"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_skips_the_tower_and_fits_the_published_model(
    make_multimodal, make_trainer, logits_of, tmp_path, device, recwarn, kind, targets
):
    published = make_multimodal(kind, tmp_path / "base")
    trainer = make_trainer(tmp_path / "base", peft_config=lora(targets), use_cpu=device == "cpu", bf16=False)
    trainer.train()
    trainer.save_model()
    assert not tower_keys(load_file(tmp_path / "run/adapter_model.safetensors"))
    reloaded = logits_of(peft.PeftModel.from_pretrained(published(), tmp_path / "run"))
    assert_close(reloaded, logits_of(trainer.model), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(reloaded, logits_of(published()), atol=1e-3)
    assert not [each for each in recwarn if "adapter keys" in str(each.message)]


def test_a_tower_gets_an_adapter_when_a_target_names_it(make_multimodal, make_trainer, tmp_path):
    make_multimodal("qwen3_5", tmp_path / "base")
    assert tower_keys(
        n
        for n, _ in make_trainer(tmp_path / "base", peft_config=lora(["q_proj", "qkv"])).model.named_parameters()
        if "lora" in n
    )
    with pytest.raises(ValueError, match=r"All that would train is in model\.visual"):
        make_trainer(tmp_path / "base", peft_config=lora(["qkv"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_save_keeps_the_tower_and_the_processor(make_multimodal, make_trainer, logits_of, same, tmp_path, kind):
    published = make_multimodal(kind, tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text('{"size": 7}')
    (trainer := make_trainer(tmp_path / "base", weight_decay=0.5)).train()
    trainer.save_model()
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "run"))
    assert tower_keys(before)
    same([after[key] for key in tower_keys(before)], [before[key] for key in tower_keys(before)])
    assert_close(logits_of(published(tmp_path / "run")), logits_of(trainer.model))
    assert (tmp_path / "run/preprocessor_config.json").read_text() == '{"size": 7}'


@pytest.mark.parametrize(
    "options",
    [
        {"targets": "all-linear"},
        {"targets": ["model.layers.1.mlp.up_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"targets": r"model\.layers\.\d\.mlp\.up_proj", "alpha_pattern": {"model.layers.0.mlp.up_proj": 30}},
        {"layers_to_transform": [1]},
    ],
)
def test_an_adapter_of_the_text_only_class_loads(
    make_multimodal, make_trainer, as_if_trained, logits_of, tmp_path, options
):
    make_multimodal("qwen3_5", tmp_path / "base")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    (sft := as_if_trained(peft.get_peft_model(text_only, lora(**options)))).save_pretrained(tmp_path / "sft")
    assert_close(logits_of(make_trainer(tmp_path / "sft").model), logits_of(sft))


def test_an_adapter_with_the_names_of_transformers_4_loads(
    make_multimodal, make_trainer, as_if_trained, logits_of, tmp_path
):
    published = make_multimodal("gemma3", tmp_path / "base")
    (sft := as_if_trained(peft.get_peft_model(published(), lora()))).save_pretrained(tmp_path / "sft")
    path = tmp_path / "sft/adapter_model.safetensors"
    old = {
        key.replace("model.language_model.", "language_model.model.").replace(
            "model.model.vision_tower.", "model.vision_tower.vision_model."
        ): tensor.clone()
        for key, tensor in load_file(path).items()
    }
    assert "base_model.model.language_model.model.layers.0.self_attn.q_proj.lora_A.weight" in old
    save_file(old, path)
    assert_close(logits_of(make_trainer(tmp_path / "sft").model), logits_of(sft))


@pytest.mark.parametrize(
    ("name", "kind", "adapter"),
    [
        ("text-only-lora", "qwen3_5_moe", lora("all-linear")),
        ("text-only-whole", "qwen3_5", None),
        ("tower-lora", "gemma3", lora()),
        ("pissa", "gemma3", lora(init_lora_weights="pissa")),
    ],
)
def test_a_stored_checkpoint_goes_on_as_its_own_run_did(
    make_multimodal, make_trainer, column, tmp_path, monkeypatch, name, kind, adapter
):
    """Commit f0b76f9 wrote them. It loaded the text-only class, trained towers, and took the base as the reference."""
    monkeypatch.chdir(tmp_path)
    make_multimodal(kind, "base")
    options = {"peft_config": adapter, "beta": 0.1, "max_steps": 4, "output_dir": "run", "disable_dropout": True}
    metrics, sample = ("reward", "kl", "grad_norm"), SAMPLES / name
    if not sample.exists() and os.environ.get("WRITE_SAMPLES"):
        (whole := make_trainer("base", **options, save_strategy="steps", save_steps=2)).train()
        shutil.copytree("run/checkpoint-2", sample / "checkpoint-2")
        (sample / "unbroken.json").write_text(json.dumps({metric: column(whole, metric) for metric in metrics}))
    (resumed := make_trainer("base", **options)).train(sample / "checkpoint-2")
    unbroken = json.loads((sample / "unbroken.json").read_text())
    for metric in metrics:
        assert column(resumed, metric) == pytest.approx(unbroken[metric], rel=5e-3, abs=1e-6), metric
