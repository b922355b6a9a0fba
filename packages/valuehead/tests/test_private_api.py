"""Contract tests: each one fails if a library changes a private or undocumented API that the package relies on."""

import inspect
from types import MethodType

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from elbowroom.valuehead import private_api


def test_torch_compile_prefixes_keys():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{private_api.COMPILED_PREFIX}weight"]


def test_the_multimodal_classes_are_listed_by_name():
    assert {"Gemma3ForConditionalGeneration", "Qwen3VLForConditionalGeneration"} <= private_api.MULTIMODAL_CLASSES
    assert "LlamaForCausalLM" not in private_api.MULTIMODAL_CLASSES


def test_a_missing_file_gives_none(tmp_path):
    (tmp_path / "present.json").write_text("{}")
    assert private_api.find_file(str(tmp_path), "present.json") == str(tmp_path / "present.json")
    assert private_api.find_file(str(tmp_path), "absent.json") is None


def test_a_forgotten_key_mapping_is_not_reversed_on_saving(llama, tmp_path):
    (backbone := llama.backbone()).config.save_pretrained(tmp_path)
    save_file(
        {f"wrapped.{key}": tensor for key, tensor in backbone.state_dict().items()}, tmp_path / "model.safetensors"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, key_mapping={r"^wrapped\.": ""})
    private_api.forget_key_mapping(model, "wrapped")
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == backbone.state_dict().keys()


def test_input_grad_hooks_are_detected(llama):
    model = llama.backbone()
    assert not private_api.has_input_grad_hooks(model)
    model.enable_input_require_grads()
    assert private_api.has_input_grad_hooks(model)
    model.disable_input_require_grads()
    assert not private_api.has_input_grad_hooks(model)


def test_fsdp_parameters_count_as_sharded():
    from torch.distributed.fsdp._flat_param import FlatParameter
    from torch.distributed.tensor import DTensor

    assert not private_api.is_sharded(nn.Parameter(torch.ones(1)))
    assert private_api.is_sharded(FlatParameter(torch.ones(1)))
    assert hasattr(DTensor, "device_mesh")


def test_bitsandbytes_has_the_repacking_flag():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(64, 64)
    assert "support_avx512bf16_for_cpu" in vars(layer)
    layer.support_avx512bf16_for_cpu = True
    private_api.disable_bitsandbytes_repacking(layer)
    assert not layer.support_avx512bf16_for_cpu


@pytest.mark.parametrize("target", ["layer", "function"])
def test_a_replaced_forward_counts_as_a_hub_kernel(llama, target):
    pytest.importorskip("kernels")
    block = (model := llama.backbone()).model.layers[0]
    if not hasattr(model, "kernels_mode"):
        pytest.skip("this transformers records no mode, so kernels are never looked for")
    layer = block.input_layernorm if target == "layer" else next(iter(block.self_attn._kernel_funcs.values()))
    assert not private_api.runs_hub_kernel(model)
    layer.forward = MethodType(lambda *_: None, layer)
    assert private_api.runs_hub_kernel(model)


def test_kernelizing_sets_forward_on_the_instance(monkeypatch):
    kernels = pytest.importorskip("kernels")

    @kernels.use_kernel_forward_from_hub("Contract")
    class Layer(nn.Module):
        def forward(self):
            return "plain"

    class Kernel(nn.Module):
        def forward(self):
            return "kernel"

    monkeypatch.setattr(kernels.LayerRepository, "load", lambda _: Kernel)
    repository = kernels.LayerRepository("nobody/contract", layer_name="Kernel", revision="main")
    with kernels.use_kernel_mapping({"Contract": {"cpu": repository}}, inherit_mapping=False):
        layer = kernels.kernelize(Layer(), mode=kernels.Mode.INFERENCE, device="cpu")
    assert (layer(), private_api.runs_hub_kernel(layer)) == ("kernel", True)


def test_transformers_takes_a_kernel_mode(llama, monkeypatch):
    kernels = pytest.importorskip("kernels")
    model, modes = llama.backbone(), []
    assert "mode" in inspect.signature(model.set_use_kernels).parameters
    monkeypatch.setattr(model, "set_use_kernels", lambda _, mode: modes.append(mode))
    private_api.use_training_kernels(model)
    assert not modes
    monkeypatch.setattr(type(model), "use_kernels", True)
    private_api.use_training_kernels(model)
    assert modes == [kernels.Mode.TRAINING]


def test_children_load_from_the_dict_that_the_parents_hook_changed():
    class Parent(nn.Module):
        def _load_from_state_dict(self, state_dict, prefix, *args, **kwargs):
            state_dict["child.weight"] = state_dict.pop("weight")
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    (parent := Parent()).child = nn.Linear(1, 1, bias=False)
    parent.load_state_dict(state := {"weight": torch.full((1, 1), 7.0)})
    assert (parent.child.weight.item(), list(state)) == (7, ["weight"])


def test_pefts_tuner_holds_several_active_adapters(llama, lora):
    model = pytest.importorskip("peft").get_peft_model(llama.backbone(), lora())
    model.add_adapter("second", lora())
    model.base_model.set_adapter(["default", "second"])
    assert (model.base_model.active_adapter, model.active_adapter) == (["default", "second"], "default")


def test_peft_names_parameters_after_their_adapter(llama, lora):
    classifier = transformers.LlamaForSequenceClassification(llama.backbone().config)
    model = pytest.importorskip("peft").get_peft_model(classifier, lora("SEQ_CLS"))
    assert "default" in vars(classifier)["peft_config"]
    assert dict(model.named_parameters()).keys() >= {
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "base_model.model.score.modules_to_save.default.weight",
        "base_model.model.score.original_module.weight",
    }
