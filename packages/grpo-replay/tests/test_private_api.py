"""What `private_api` assumes of torch, transformers and peft. A failure here names what a new release has changed."""

import ctypes

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from elbowroom.grpo_replay.model import private_api


def test_tensors_are_copied_in_place():
    targets, sources = [torch.zeros(2), torch.zeros(3, 1)], [torch.rand(2), torch.rand(3, 1)]
    private_api.copy_tensors(targets, sources)
    assert all(map(torch.equal, targets, sources))


def test_the_cpus_flash_attention_gives_its_log_sum_exp_and_takes_grouped_heads():
    tensors = [torch.randn(1, heads, 5, 8, requires_grad=True) for heads in (4, 1, 1)]
    options, upstream = {"dropout_p": 0.0, "is_causal": False, "scale": 0.5}, torch.randn(1, 4, 5, 8)
    scores = tensors[0] @ tensors[1].mT * 0.5
    expected = scores.softmax(-1) @ tensors[2]
    with torch.no_grad():
        results = private_api.cpu_flash_attention(*tensors, **options)
        grads = private_api.cpu_flash_attention_backward(upstream, *tensors, *results, **options)
    torch.testing.assert_close(results, (expected, scores.logsumexp(-1)))
    torch.testing.assert_close(grads, torch.autograd.grad(expected, tensors, upstream))


def test_the_causal_bias_lines_the_queries_up_with_the_last_keys():
    query, key, attend = (
        torch.randn(1, 1, 2, 8),
        torch.randn(1, 1, 5, 8),
        torch.nn.functional.scaled_dot_product_attention,
    )
    got = attend(query, key, key, private_api.lower_right_causal_bias(2, 5))
    torch.testing.assert_close(got, attend(query, key, key, torch.ones(2, 5).tril(3).bool()))


def test_torchs_library_has_its_parallel_loop():
    assert ctypes.CDLL(private_api.torch_library()).torch_parallel_for


@pytest.mark.parametrize("hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_kind_of_hook_is_seen(hook):
    layer = torch.nn.Linear(1, 1)
    with getattr(layer, f"register_{hook}")(print):
        assert private_api.has_hooks(layer)
    assert not private_api.has_hooks(layer)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies_by_the_transposed_weight():
    rows, weight = torch.randn(3, 8), torch.randn(5, 8)
    torch.testing.assert_close(private_api.onednn_linear()(rows, weight, None, "none", [], ""), rows @ weight.T)


def test_attention_can_be_switched_for_a_block(make_model):
    model, ids = make_model(), torch.tensor([[4, 5]])
    with private_api.using_attention("eager", [model.config]):
        assert private_api.attention_implementation(model.config) == "eager"
        assert model(ids, output_attentions=True).attentions[0].shape == (1, 4, 2, 2)
    assert private_api.attention_implementation(model.config) == "sdpa"


def test_an_adapter_that_transformers_added_is_seen(make_model, lora):
    model = make_model()
    assert not private_api.has_native_adapter(model)
    model.add_adapter(lora)
    assert private_api.has_native_adapter(model)


def test_a_models_class_attributes(make_model):
    model = make_model()
    assert private_api.decoder_layer_classes(model) == [type(model.model.layers[0]).__name__]
    assert "wo" in private_api.modules_kept_in_float32(transformers.T5ForConditionalGeneration)


def test_a_model_is_built_from_a_config(make_model):
    model = private_api.model_from_config(transformers.LlamaForCausalLM, make_model().config, torch.bfloat16)
    assert (type(model), model.dtype) == (transformers.LlamaForCausalLM, torch.bfloat16)


def test_an_edited_generation_config_no_longer_says_that_it_is_derived(make_model):
    config = transformers.GenerationConfig.from_model_config(make_model().config)
    assert config.to_dict()["_from_model_config"]
    private_api.mark_as_edited(config)
    assert not config.to_dict()["_from_model_config"]


def test_a_layer_lists_the_functions_that_a_hub_kernel_may_replace(make_model):
    pytest.importorskip("kernels")
    layer = (model := make_model()).model.layers[0]
    assert private_api.kernel_functions(layer.mlp) == []
    if hasattr(model, "kernels_mode"):  # Without that, the functions are never looked for.
        assert [function.kernel_layer_name for function in private_api.kernel_functions(layer.self_attn)]


def test_the_experts_gate_is_swiglu(make_model):
    experts, gate_up = make_model("mixtral").model.layers[0].mlp.experts, torch.randn(3, 8)
    torch.testing.assert_close(private_api.apply_expert_gate(experts, gate_up), F.silu(gate_up[:, :4]) * gate_up[:, 4:])


def test_an_optional_file_may_be_missing(model_folder):
    assert private_api.optional_file(str(model_folder), "config.json", {}) == model_folder / "config.json"
    assert private_api.optional_file(str(model_folder), "absent.json", {}) is None


def test_the_packed_products_multiply_by_the_transposed_codes(device):
    rows, codes = torch.randn(3, 64, device=device).bfloat16(), torch.randint(16, (16, 64), device=device)
    numbers = torch.rand(2, 16, 2, device=device).bfloat16()
    scales, zeros = numbers.float().transpose(0, 1).repeat_interleave(32, 1).unbind(-1)
    got = private_api.int4_product(rows, private_api.pack_int4(codes.to(torch.int8)), 32, numbers)
    torch.testing.assert_close(got.float(), rows.float() @ ((codes - 8) * scales + zeros).T, rtol=0.02, atol=0.5)
    rows, codes, scales = rows.cpu(), codes.cpu(), numbers[0, :, 0].contiguous().cpu()
    got = private_api.int8_product(rows, codes.to(torch.int8), scales)
    torch.testing.assert_close(got.float(), rows.float() @ codes.float().T * scales, rtol=0.02, atol=0.1)


def test_the_factors_of_lora_on_experts_give_pefts_update(make_model):
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    wrapper = peft.get_peft_model(make_model("mixtral"), config).base_model.model.model.layers[0].mlp.experts
    down, up, scaling = private_api.expert_lora_factors(wrapper, "default")
    torch.testing.assert_close((down @ up).mT * scaling, wrapper.get_delta_weight("default"))
