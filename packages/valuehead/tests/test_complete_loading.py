"""A checkpoint loads in the class that it names, with no tensor dropped or made up."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from elbowroom.valuehead import AutoModelForCausalLMWithValueHead as Causal

peft = pytest.importorskip("peft")

IDS = torch.arange(2, 14).view(2, 6)
UP = "model.layers.1.mlp.up_proj"
FACTOR = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.fixture(params=["qwen3_5", "qwen3_vl"])
def published(request, tmp_path):
    text = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": rope, "use_cache": False}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.AutoConfig.for_model(request.param, text_config=text, vision_config=vision)
    (model := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "base")
    return lambda folder=tmp_path / "base": type(model).from_pretrained(folder)


def trained(model, targets="all-linear", **options):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


def rewrite(path, changes):
    tensors = load_file(path) | changes
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"})


def test_a_save_keeps_the_vision_tower(published, same, tmp_path):
    (model := Causal.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "saved")
    same(published(tmp_path / "saved").state_dict(), published().state_dict())
    same(Causal.from_pretrained(tmp_path / "saved").compute_values(IDS), model(IDS)[2])


def test_a_new_adapter_skips_the_tower_and_fits_the_published_model(published, tmp_path):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    (model := Causal.from_pretrained(tmp_path / "base", peft_config=config)).save_pretrained(tmp_path / "saved")
    assert not [key for key in load_file(tmp_path / "saved/adapter_model.safetensors") if "visual" in key]
    assert_close(peft.PeftModel.from_pretrained(published(), tmp_path / "saved")(input_ids=IDS).logits, model(IDS)[0])
    assert_close(Causal.from_pretrained(tmp_path / "saved")(IDS), model(IDS))


def test_an_adapter_of_the_published_class_loads(published, tmp_path):
    (sft := trained(published())).save_pretrained(tmp_path / "sft")
    assert_close(Causal.from_pretrained(tmp_path / "sft")(IDS)[0], sft(input_ids=IDS).logits)


@pytest.mark.parametrize("published", ["qwen3_5"], indirect=True)
@pytest.mark.parametrize("targets", ["all-linear", [UP], r"model\.layers\.\d\.mlp\.up_proj"])
def test_an_adapter_of_the_text_only_class_loads(published, tmp_path, targets):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    (sft := trained(text_only, targets, alpha_pattern={UP: 30})).save_pretrained(tmp_path / "sft")
    assert_close(Causal.from_pretrained(tmp_path / "sft")(IDS)[0], sft(input_ids=IDS).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{UP}.weight": None}, f"lacks 1 of the model's weights, such as {UP}"),
        ({"lm_head.weight": None}, "lacks 1 of the model's weights, such as lm_head"),
        ({f"{UP}.weight_scale": torch.ones(())}, f"has {UP}.weight_scale"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(llama, tmp_path, changes, message):
    llama.backbone().save_pretrained(tmp_path)
    rewrite(tmp_path / "model.safetensors", changes)
    with pytest.raises(ValueError, match=message):
        Causal.from_pretrained(tmp_path)


def test_a_critic_may_start_from_a_classifier(llama, same, tmp_path, caplog):
    (classifier := transformers.LlamaForSequenceClassification(llama.backbone().config)).save_pretrained(tmp_path)
    same(Causal.from_pretrained(tmp_path).pretrained_model.model.state_dict(), classifier.model.state_dict())
    assert "lacks lm_head.weight" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({FACTOR: None}, "lacks 1 tensors"),
        ({FACTOR.replace(".1.", ".7."): torch.ones(16, 2)}, "match nothing.*layers.7"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llama, tmp_path, changes, message):
    llama.backbone().save_pretrained(tmp_path / "base")
    trained(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")).save_pretrained(tmp_path / "sft")
    rewrite(tmp_path / "sft/adapter_model.safetensors", changes)
    with pytest.raises(ValueError, match=message):
        Causal.from_pretrained(tmp_path / "sft")
