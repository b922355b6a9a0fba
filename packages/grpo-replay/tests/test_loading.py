"""No tensor of a checkpoint or an adapter is dropped or made up in silence."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

UP = "model.layers.1.mlp.up_proj"
FACTOR = f"base_model.model.{UP}.lora_B.weight"


def rewrite(path, changes):
    tensors = load_file(path) | changes
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": None}, f"lacks 1 of the weights.*{UP}"),
        ({"lm_head.weight": None}, "lacks 1 of the weights.*lm_head"),
        ({f"{UP}.weight": torch.ones(3, 3)}, rf"{UP}.weight has the shape \[3, 3\]"),
        ({f"{UP}.weight_scale": torch.ones(())}, f"has {UP}.weight_scale"),
        ({f"{UP}.bias": torch.ones(48)}, f"has {UP}.bias"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(make_trainer, model_folder, changes, message):
    rewrite(model_folder / "model.safetensors", changes)
    with pytest.raises(ValueError, match=message):
        make_trainer(model_folder)


def test_a_tensor_of_no_layer_is_named_in_a_warning(make_trainer, model_folder, caplog):
    rewrite(model_folder / "model.safetensors", {"v_head.summary.weight": torch.ones(1, 32)})
    make_trainer(model_folder)
    assert "no place for 1 tensors" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({FACTOR: None}, f"lacks 1 tensors.*{UP}.lora_B"),
        ({FACTOR.replace(".1.", ".7."): torch.ones(48, 4)}, "1 of its tensors match nothing.*layers.7"),
        ({FACTOR: torch.ones(48, 5)}, f"shapes differ for .*{UP}"),
        ({"base_model.model.lm_head.weight": None}, "lacks .*lm_head"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(make_trainer, model_folder, lora, tmp_path, changes, message):
    lora.modules_to_save = ["lm_head"]
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(base, lora).save_pretrained(tmp_path / "sft")
    rewrite(tmp_path / "sft/adapter_model.safetensors", changes)
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path / "sft")


@pytest.mark.parametrize("is_loaded", [False, True])
def test_scales_that_nothing_applies_are_refused(make_trainer, model_folder, lora, is_loaded):
    config = json.loads((path := model_folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder) if is_loaded else model_folder
    with pytest.raises(ValueError, match="quantized by modelopt NVFP4"):
        make_trainer(model, peft_config=lora)


def test_a_model_that_reads_later_tokens_is_refused(make_trainer, make_model):
    with pytest.raises(ValueError, match="BertLMHeadModel is not causal"):
        make_trainer(make_model("bert"))
