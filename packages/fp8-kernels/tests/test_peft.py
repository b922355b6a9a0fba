"""LoRA on FP8 through ordinary peft, against the same adapters on a dequantized copy."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

from elbowroom.fp8_kernels import FP8Linear, get_lora_parameters, quantize_model

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = [
    ("llama", {}),
    ("qwen2", {"use_dora": True}),
    ("gpt2", {"fan_in_fan_out": True}),
    ("qwen3_moe", EXPERTS),
    ("gpt_oss", EXPERTS),
]


@pytest.mark.parametrize(("model_type", "options"), CASES)
def test_train_disable_save_load_and_merge(
    make_model, dequantized_copy, add_lora, gradients, logits, device, tmp_path, model_type, options
):
    def close(got, expected):
        torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-3)

    base = quantize_model(make_model(model_type).to(device))
    frozen = logits(base)
    reference, model = (
        add_lora(dequantized_copy(make_model(model_type).to(device), base), **options),
        add_lora(base, **options),
    )
    close(gradients(model), gradients(reference))
    assert (logits(model) - frozen).abs().max() > 0.01
    with model.disable_adapter():
        assert torch.equal(logits(model), frozen)

    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(quantize_model(make_model(model_type).to(device)), tmp_path)
    close(logits(loaded), logits(model))
    close(logits(copy.deepcopy(loaded).merge_and_unload(safe_merge=True)), logits(reference))
    close(logits(loaded.merge_and_unload()), logits(reference))


@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("qwen3_moe", EXPERTS)])
def test_adapters_are_made_in_a_trainable_dtype(make_model, model_type, options):
    config = peft.LoraConfig(**{"target_modules": "all-linear"} | options)
    model = peft.get_peft_model(quantize_model(make_model(model_type).bfloat16()), config, autocast_adapter_dtype=False)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.bfloat16}
    down = model.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"].weight
    assert not torch.equal(down, down.to(torch.float8_e4m3fn).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_merging_keeps_an_update_of_a_thousandth(add_lora, plain_dequantize, dtype):
    model = add_lora(quantize_model(nn.Sequential(nn.Linear(512, 512, dtype=dtype))))
    layer = model.base_model.model[0]
    before = plain_dequantize(layer.base_layer.weight, layer.base_layer.weight_scale_inv, (1, 32))
    layer.scaling["default"] *= float(0.001 * before.norm() / layer.get_delta_weight("default").detach().norm())
    update = layer.get_delta_weight("default").detach()

    (merged,) = model.merge_and_unload()
    assert (type(merged), merged.weight.dtype, list(merged.state_dict())) == (nn.Linear, dtype, ["weight", "bias"])
    assert torch.equal(merged.weight, (before + update).to(dtype))
    assert ((merged.weight - before) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)


def test_quantizing_after_the_adapters_are_on(make_model, add_lora, logits):
    late, early = quantize_model(add_lora(make_model())), add_lora(quantize_model(make_model()))
    assert torch.equal(logits(late), logits(early))
    assert torch.equal(logits(late.merge_and_unload()), logits(early.merge_and_unload()))


def test_get_lora_parameters(add_lora):
    model = add_lora(quantize_model(nn.Sequential(nn.Linear(32, 8))), lora_alpha=12)
    layer, x = model.base_model.model[0], torch.randn(3, 32)
    base = layer.base_layer
    expected = base.weight, base.bias, base.weight_scale_inv, layer.lora_A.default.weight, layer.lora_B.default.weight
    *tensors, scaling = get_lora_parameters(layer)
    assert (list(map(id, tensors)), scaling) == (list(map(id, expected)), 3)
    with model.disable_adapter():
        assert get_lora_parameters(layer)[3:] == get_lora_parameters(base)[3:] == (None, None, None)

    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    *_, down, up, scaling = get_lora_parameters(layer)
    torch.testing.assert_close(base(x) + scaling * x @ down.T @ up.T, layer(x))


def test_get_lora_parameters_gives_scales_only_for_fp8(add_lora):
    base = SimpleNamespace(weight=torch.ones(2, 2).bfloat16(), bias=None, weight_scale_inv=torch.ones(1))
    assert get_lora_parameters(SimpleNamespace(base_layer=base, disable_adapters=True))[1:] == (None,) * 5
    with pytest.raises(ValueError, match="`weight_scale_inv` is missing"):
        get_lora_parameters(SimpleNamespace(weight=FP8Linear(2, 2).weight))
    with pytest.raises(ValueError, match="more than `B @ A`"):
        get_lora_parameters(add_lora(nn.Sequential(nn.Linear(4, 4)), use_dora=True).base_model.model[0])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="orthogonal"), "rounded this adapter"),
        (peft.HRAConfig(target_modules=["q_proj"]), "HRALinear is not supported"),
    ],
)
def test_adapters_that_would_be_wrong_are_refused(make_model, config, message):
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(quantize_model(make_model()), config)
