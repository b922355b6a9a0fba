"""Contract tests: each fails if torch, transformers or peft changes a private API that the package relies on."""

import ctypes
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from elbowroom.fp8_kernels import private_api, quantize_model

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def mixtral_checkpoint(make_model, tmp_path):
    """A model with stacked experts, and its checkpoint's tensors, which store the experts one by one."""
    model = make_model("mixtral", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    return model, load_file(tmp_path / "model.safetensors")


# torch


def test_dispatch_modes_are_detected():
    assert not private_api.is_in_torch_dispatch_mode()
    with FlopCounterMode(display=False):
        assert private_api.is_in_torch_dispatch_mode()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows loads torch_cpu.dll instead")
def test_the_extension_links_to_the_thread_pool():
    assert ctypes.CDLL(private_api.TORCH_EXTENSION_PATH).torch_parallel_for


def test_ddp_reads_the_names_to_ignore(tmp_path):
    layer = nn.Linear(2, 2)
    setattr(layer, private_api.DDP_IGNORE_ATTRIBUTE, iter(["bias"]))  # Any iterable has to work.
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        assert set(nn.parallel.DistributedDataParallel(layer).parameters_to_ignore) == {"bias"}
    finally:
        dist.destroy_process_group()


def test_forward_ad_is_detected():
    seen = [private_api.is_forward_ad_active()]
    with forward_ad.dual_level():
        seen.append(private_api.is_forward_ad_active())
    torch.func.jvp(lambda x: seen.append(private_api.is_forward_ad_active()) or x, (torch.ones(1),), (torch.ones(1),))
    assert seen == [False, True, True]


def test_an_in_place_edit_changes_the_version():
    tensor = torch.ones(2)
    before = private_api.tensor_version(tensor)
    tensor[:1].add_(1)
    assert private_api.tensor_version(tensor) > before
    with torch.inference_mode():
        assert private_api.tensor_version(torch.ones(2)) == 0


@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_detected(hook):
    layer = nn.Identity()
    with getattr(layer, f"register_{hook}_hook")(print):
        assert private_api.has_hooks(layer)
    assert not private_api.has_hooks(layer)


def test_a_clone_has_other_children_and_leaves_the_module_alone():
    model, x = nn.Sequential(nn.ReLU()).eval(), -torch.ones(1)
    clone = private_api.clone_module(model, {"0": nn.Identity()}, training=True)
    assert (clone(x).item(), clone.training) == (-1, True)
    assert (model(x).item(), model.training) == (0, False)


def test_casts_and_loading_go_through_the_hooks_of_a_child():
    calls = []

    class Child(nn.Linear):
        def _apply(self, fn, recurse=True):
            calls.append([fn(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.float32, torch.uint8)])
            return super()._apply(fn, recurse)

        def _load_from_state_dict(self, state_dict, prefix, *others):
            calls.append(prefix + "weight" in state_dict)
            super()._load_from_state_dict(state_dict, prefix, *others)

    model = nn.Sequential(Child(2, 2)).to(torch.bfloat16)
    model.load_state_dict(model.state_dict())
    assert calls == [[torch.bfloat16, torch.uint8], True]


# transformers


def test_routes_rebuild_the_models_tensors(mixtral_checkpoint):
    model, stored = mixtral_checkpoint
    routes, conversions = private_api.find_routes(model, stored)
    rebuilt = {}
    for route in routes:
        converted = route.convert({name: stored[name] for name in route.sources})
        assert list(converted) == route.targets
        rebuilt |= converted
    torch.testing.assert_close(rebuilt, model.state_dict(), atol=0, rtol=0)
    assert 0 < len(conversions) <= len(private_api.default_conversions(model))


def test_a_route_reports_tensors_that_do_not_fit(mixtral_checkpoint):
    model, stored = mixtral_checkpoint
    route = next(route for route in private_api.find_routes(model, stored)[0] if route.target.startswith(EXPERTS))
    with pytest.raises(ValueError, match="do not fit together"):
        route.convert({name: torch.ones(index + 1, 2) for index, name in enumerate(route.sources)})


def test_conversions_are_reverted(mixtral_checkpoint):
    model, stored = mixtral_checkpoint
    for conversions in (None, private_api.find_routes(model, stored)[1]):
        reverted = private_api.revert_conversions(model, conversions, model.state_dict())
        torch.testing.assert_close(reverted, stored, atol=0, rtol=0)


def test_saving_applies_only_the_conversions_on_the_model(mixtral_checkpoint, tmp_path):
    model, _ = mixtral_checkpoint
    setattr(model, private_api.CONVERSIONS_ATTRIBUTE, [])
    model.save_pretrained(tmp_path / "again")
    assert load_file(tmp_path / "again/model.safetensors").keys() == model.state_dict().keys()


def test_conversions_name_their_operations(make_model):
    from transformers.core_model_loading import Transpose

    assert private_api.only_move_rows(private_api.default_conversions(make_model("mixtral")))
    assert not private_api.only_move_rows([transformers.WeightConverter("a", "b", operations=[Transpose()])])


def test_tied_weights_are_listed_and_removed(make_model):
    model = make_model(tie_word_embeddings=True)
    assert private_api.loading_rules(model)[0] == {"lm_head.weight": "model.embed_tokens.weight"}
    assert model.state_dict().keys() - private_api.remove_tied_weights(model, model.state_dict()) == {"lm_head.weight"}


def test_a_model_class_declares_its_loading_rules(make_model):
    config = make_model().config
    _, optional, ignored = private_api.loading_rules(make_model("gpt2"))
    assert not optional
    assert any("bias" in pattern for pattern in ignored)
    assert any("norm" in name for name in private_api.float32_module_names(make_model("gpt_oss")))
    assert type(private_api.model_from_config(transformers.LlamaModel, config)) is transformers.LlamaModel


def test_flash_attention_takes_the_configs_dtype_for_a_quantized_model():
    from transformers.integrations.flash_attention import get_target_dtype

    attention = nn.Sequential(nn.Linear(2, 2, dtype=torch.float16))
    attention.config = SimpleNamespace(dtype=torch.bfloat16)
    assert get_target_dtype(torch.ones(1), attention) == torch.float16
    setattr(attention.config, private_api.QUANTIZED_CONFIG_ATTRIBUTE, True)
    assert get_target_dtype(torch.ones(1), attention) == torch.bfloat16


@pytest.mark.parametrize(("model_type", "path"), [("falcon", private_api.FALCON_LINEAR), ("gpt2", private_api.CONV1D)])
def test_linear_classes_are_where_we_expect(make_model, model_type, path):
    assert path in {f"{type(layer).__module__}.{type(layer).__name__}" for layer in make_model(model_type).modules()}


def test_an_adapter_that_transformers_added_is_detected(make_model):
    model = make_model()
    assert not private_api.saves_only_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert private_api.saves_only_adapter(model)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_experts_compute_what_their_flags_and_methods_say(make_model, model_type):
    experts = make_model(model_type).get_submodule(EXPERTS)
    x, expert_ids = torch.randn(3, 64), torch.zeros(3, dtype=torch.long)

    def project(name, rows):
        weight = getattr(experts, name)[0]
        out = rows @ (weight if experts.is_transposed else weight.T)
        return out + getattr(experts, f"{name}_bias")[0] if experts.has_bias else out

    rows = project("down_proj", private_api.activate_experts(experts, project("gate_up_proj", x)))
    expected = experts(x, expert_ids[:, None], torch.ones(3, 1))
    torch.testing.assert_close(private_api.normalize_experts(experts, rows, expert_ids), expected)


def test_the_experts_interface_applies_the_same_output_norm(make_model):
    experts = make_model("mixtral", experts_implementation="batched_mm").get_submodule(EXPERTS)
    if not hasattr(experts, "has_post_expert_norm"):
        pytest.skip("this transformers has no norm after experts")
    inputs = torch.randn(3, 64), torch.tensor([[2], [0], [1]]), torch.ones(3, 1)
    plain = experts(*inputs)
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda rows, ids: rows + ids[:, None]
    torch.testing.assert_close(private_api.normalize_experts(experts, plain, inputs[1][:, 0]), experts(*inputs))


def test_trainer_calls_the_wrapped_validation(make_model, tmp_path):
    model, seen = make_model(), []
    with private_api.wrap_trainer_validation(lambda validate, model: seen.append((validate(model), model))):
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none"))
    assert seen == [(None, model)]


def test_transformers_calls_the_quantizers_hooks(make_model, tmp_path):
    model = quantize_model(make_model("mixtral", num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    assert any(name.endswith(".0.w1.weight_scale_inv") for name in load_file(tmp_path / "model.safetensors"))
    model.dequantize()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not hasattr(model, "hf_quantizer")


# peft


def test_lora_layers_and_variants_are_recognized(add_lora):
    for use_dora in (False, True):
        layer = add_lora(nn.Sequential(nn.Linear(4, 4)), use_dora=use_dora).base_model.model[0]
        assert private_api.is_lora_layer(layer)
        assert private_api.is_lora_linear(layer)
        assert private_api.is_lora_variant(layer, "default") == use_dora
        assert not private_api.is_lora_layer(layer.base_layer)


def test_peft_walks_a_new_wrapper(add_lora):
    walks = []

    class Base(nn.Linear):
        def named_modules(self, memo=None, prefix="", remove_duplicate=True):
            walks.append((prefix, set(memo or ())))
            return super().named_modules(memo, prefix, remove_duplicate)

    wrapper = add_lora(nn.Sequential(Base(4, 4))).base_model.model[0]
    assert ("base_layer", {wrapper}) in walks


def test_peft_reads_compute_dtype_and_dequantizes_a_layer_with_w_q():
    from peft.utils.integrations import dequantize_module_weight

    base = quantize_model(nn.Sequential(nn.Linear(32, 4, dtype=torch.bfloat16)))
    assert torch.equal(dequantize_module_weight(base[0]), base[0].dequantize())
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]), autocast_adapter_dtype=False)
    assert base[0].lora_A["default"].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_expert_factors_give_pefts_update(make_model, add_lora, model_type, name):
    model = add_lora(make_model(model_type), target_modules=[], target_parameters=[f"experts.{name}"])
    wrapper = model.get_base_model().get_submodule(EXPERTS)
    experts = wrapper.get_base_layer()
    assert private_api.is_lora_layer(wrapper)
    assert wrapper.parameter_name == name
    assert wrapper.get_param() is getattr(experts, name)
    down, up = private_api.expert_lora_factors(wrapper, "default")
    update = wrapper.get_delta_weight("default")
    torch.testing.assert_close(down @ up, update if experts.is_transposed else update.mT)


def test_peft_merges_through_the_wrappers_instance(add_lora):
    model, calls = add_lora(nn.Sequential(nn.Linear(4, 4))), []
    model.base_model.model[0].merge = lambda **_: calls.append("merge")
    model.merge_adapter()
    model.merge_and_unload()
    assert calls == ["merge", "merge"]
