"""The popular part of the sweep, quantized checkpoints as they are published, and what a vision tower costs."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sweep
from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.offload_weights import streaming_handle
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead as WithValueHead
from tiny_architectures import architectures, store_tiny

BUDGETS = {"none": {}, "weights": {"weight_budget": "160KiB"}, "memory": {"memory_budget": "1TiB"}}


@pytest.mark.parametrize("model_type", sweep.POPULAR)
def test_a_popular_family_trains_and_is_in_the_docs_table(tmp_path, model_type):
    result = sweep.check(model_type, tmp_path)
    assert (result.trains, result.budget) == ("yes", "yes"), result.cause
    assert f"| `{model_type}` | yes | {result.fast_path} | yes |" in sweep.TABLE.read_text()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "gpt_oss"])
def test_a_popular_family_trains_on_cuda(tmp_path, model_type):
    assert sweep.check(model_type, tmp_path, "cuda").budget == "yes"


def test_the_popular_families_exist():
    assert set(sweep.POPULAR) <= architectures().keys()


def mxfp4(name, weight):
    if weight.ndim != 3:
        return None
    codes = torch.randint(256, (len(weight), weight.shape[2], weight.shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, codes.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": codes, f"{name}_scales": scales}, convert_moe_packed_tensors(codes, scales).float()


def one_scale(name, weight):
    if not name.endswith("_proj.weight"):
        return None
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {
        name: codes,
        f"{name}_scale": scale,
        name.replace("weight", "input_scale"): torch.ones(()),
    }, codes.float() * scale


NAIVE = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "tensor"}}}
# The model type, how a tensor is stored, and the quantization config. None stands for ModelOpt's own file.
PUBLISHED = {
    "mxfp4": ("gpt_oss", mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
    "modelopt": ("llama", one_scale, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt's own file": ("qwen3_vl", one_scale, None),
    "naive": (
        "llama",
        one_scale,
        {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": NAIVE},
    ),
}


def store_quantized(layout, folder):
    """Gives a way to load the unquantized model that has the same values."""
    model_type, encode, settings = PUBLISHED[layout]
    model_class, _ = (store_tiny(model_type, folder / name) for name in ("quantized", "plain"))
    stored, plain = {}, {}
    for name, weight in load_file(folder / "plain/model.safetensors").items():
        parts, plain[name] = encode(name, weight) or ({name: weight.clone()}, weight.clone())
        stored |= parts
    for name, tensors in (("quantized", stored), ("plain", plain)):
        save_file(
            {key: each.contiguous() for key, each in tensors.items()},
            folder / name / "model.safetensors",
            {"format": "pt"},
        )
    if settings is None:
        (folder / "quantized/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    else:
        config = json.loads((path := folder / "quantized/config.json").read_text())
        path.write_text(json.dumps(config | {"quantization_config": settings}))
    return lambda: model_class.from_pretrained(folder / "plain", dtype=torch.float32, use_kernels=False)


def trainer_for(model, folder, device="cpu", adapter=None, **options):
    config = GRPOConfig(
        str(folder / "out"), use_cpu=device == "cpu", max_completion_length=4, **sweep.OPTIONS | options
    )
    return GRPOTrainer(str(model), sweep.reward, config, sweep.ROWS, peft_config=adapter)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("layout", PUBLISHED)
def test_a_quantized_checkpoint_trains_as_its_values_do(tmp_path, device, layout, budget):
    plain = store_quantized(layout, tmp_path)
    trainer = trainer_for(tmp_path / "quantized", tmp_path, device, sweep.ADAPTER, **BUDGETS[budget])
    trainer.save_model(tmp_path / "start")
    sweep.check_step(
        sweep.Step(trainer), peft.PeftModel.from_pretrained(plain(), tmp_path / "start", is_trainable=True).eval()
    )
    assert any(weight.dtype == torch.float8_e4m3fn for weight in trainer.model.parameters())
    assert budget != "weights" or streaming_handle(trainer.model).stats.loads


def test_all_weights_of_an_mxfp4_checkpoint_train(tmp_path):
    plain = store_quantized("mxfp4", tmp_path)
    sweep.check_step(sweep.Step(trainer := trainer_for(tmp_path / "quantized", tmp_path)), plain().eval())
    trainer.save_model()
    assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), trainer.model.state_dict()
    )


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(target_modules="all-linear")])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_vision_tower_never_reaches_the_gpu_under_a_budget(tmp_path, adapter, is_loaded):
    model_class = store_tiny("qwen3_vl", tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
    config.vision_config.intermediate_size = 2**18
    (model := model_class(config)).save_pretrained(tmp_path / "base")
    tower = sum(weight.nbytes for weight in model.model.visual.parameters())
    source = model_class.from_pretrained(tmp_path / "base", use_kernels=False) if is_loaded else str(tmp_path / "base")
    options = GRPOConfig(str(tmp_path / "out"), max_completion_length=4, memory_budget="1TiB", **sweep.OPTIONS)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (trainer := GRPOTrainer(source, sweep.reward, options, sweep.ROWS, peft_config=adapter)).train()
    trainer.save_model()
    assert torch.cuda.max_memory_allocated() - before < 0.75 * tower
    if adapter is None:
        assert_close(
            model_class.from_pretrained(tmp_path / "out").model.visual.state_dict(), model.model.visual.state_dict()
        )


def logits_of(model):
    return model.eval()(input_ids=sweep.PROBE, use_cache=False).logits.detach()


@pytest.mark.parametrize("model_type", ["llama4", "gemma4", "mistral3", "gpt_oss"])
def test_a_value_head_on_a_popular_family(tmp_path, model_type):
    model_class = store_tiny(model_type, tmp_path / "base")
    model = WithValueHead.from_pretrained(tmp_path / "base", peft_config=sweep.ADAPTER).eval()
    logits, _, values = model(sweep.PROBE)
    assert_close(model.compute_values(sweep.PROBE), values)
    model.save_pretrained(tmp_path / "saved")
    plain = peft.PeftModel.from_pretrained(model_class.from_pretrained(tmp_path / "base"), tmp_path / "saved")
    assert_close(logits_of(plain), logits)


def test_a_value_head_applies_every_scale_or_refuses(tmp_path, monkeypatch):
    plain = store_quantized("mxfp4", tmp_path / "mxfp4")
    model = WithValueHead.from_pretrained(tmp_path / "mxfp4/quantized", dtype=torch.float32)
    assert_close(logits_of(model.pretrained_model.float()), logits_of(plain()))

    def experts_alone(name, weight):
        return one_scale(name, weight) if ".experts." in name else None

    monkeypatch.setitem(PUBLISHED, "experts", ("qwen3_moe", experts_alone, None))
    store_quantized("experts", tmp_path / "experts")
    with pytest.raises(ValueError, match="would not apply"):
        WithValueHead.from_pretrained(tmp_path / "experts/quantized")


def test_a_value_head_with_fast_pissa_loads_as_it_was_trained(tmp_path):
    store_tiny("llama", tmp_path / "base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa_niter_2")
    with pytest.warns(UserWarning, match="exact one"):
        model = WithValueHead.from_pretrained(tmp_path / "base", peft_config=config).eval()
    model.save_pretrained(tmp_path / "saved")
    assert_close(WithValueHead.from_pretrained(tmp_path / "saved")(sweep.PROBE), model(sweep.PROBE))


@pytest.mark.parametrize(
    "options",
    [
        {"alpha_pattern": {r"(model\.layers\.0|model\.layers\.1)\.mlp\.up_proj": 64}},
        {"target_modules": r"(model\.layers\.\d+\.mlp\.up_proj|lm_head)"},
        {"trainable_token_indices": {"model.embed_tokens": [11, 250]}},
        {"modules_to_save": ["embed_tokens", "lm_head", "norm"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_option_of_a_text_only_adapter_finds_its_modules(tmp_path, options):
    store_tiny("qwen3_5", tmp_path / "base")
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    sft = peft.get_peft_model(text_only, peft.LoraConfig(**{"r": 2, "target_modules": ["up_proj"]} | options))
    for weight in sft.parameters():
        weight.data += weight.requires_grad * 0.05 * torch.randn_like(weight)
    sft.save_pretrained(tmp_path / "sft")
    assert_close(logits_of(trainer_for(tmp_path / "sft", tmp_path).model), logits_of(sft))
    assert_close(logits_of(WithValueHead.from_pretrained(tmp_path / "sft").pretrained_model), logits_of(sft))


def test_a_loaded_text_only_class_is_warned_of(tmp_path, caplog):
    model_class, config = store_tiny("qwen3_5", tmp_path), GRPOConfig(use_cpu=True)
    GRPOTrainer(model_class.from_pretrained(tmp_path), sweep.reward, config)
    assert "text part" not in caplog.text
    GRPOTrainer(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), sweep.reward, config)
    assert "the text part of a Qwen3_5ForConditionalGeneration" in caplog.text
