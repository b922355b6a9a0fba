"""Every layout, written here as its own tools write it, and what we save."""

import json
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from elbowroom.fp8_kernels import dequantize_model, load_fp8_model, quantize_model

E4M3, ALL = torch.float8_e4m3fn, 10**6
UP = "model.layers.1.mlp.up_proj.weight"


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    ignore = ["lm_head", r"re:.*layers\.0\.self_attn.*"]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
        "ignore": ignore,
    }


def exponents(grid):
    return (grid.log2().ceil() + 127).byte()


def blocks(size, **more):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": size, **more}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


# The config, the block, the scales' suffix, and how a grid is stored.
LAYOUTS = {
    "block": (blocks([128, 128], ignored_layers=["lm_head"]), (128, 128), "_scale_inv", torch.Tensor.float),
    "block of 96": (blocks([96, 48]), (96, 48), "_scale_inv", torch.Tensor.bfloat16),
    "per tensor": (blocks(None), (ALL, ALL), "_scale_inv", torch.squeeze),
    "per tensor, vLLM": ({"quant_method": "fp8", "activation_scheme": "static"}, (ALL, ALL), "_scale", torch.squeeze),
    "ue8m0": (
        blocks([128, 128], scale_fmt="ue8m0"),
        (128, 128),
        "_scale_inv",
        lambda g: exponents(g).view(torch.float8_e8m0fnu),
    ),
    "mxfp8": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), "_scale_inv", exponents),
    "compressed tensor": (compressed("tensor"), (ALL, ALL), "_scale", torch.flatten),
    "compressed channel": (compressed("channel"), (1, ALL), "_scale", torch.Tensor.bfloat16),
    "compressed block": (compressed("block", block_structure=[128, 128]), (128, 128), "_scale", torch.Tensor.float),
    "compressed naive": (compressed("channel") | {"format": "naive-quantized"}, (1, ALL), "_scale", torch.Tensor.float),
    "modelopt": (modelopt("FP8"), (ALL, ALL), "_scale", torch.squeeze),
    "modelopt channel": (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, ALL), "_scale", torch.flatten),
    "modelopt block": (modelopt("FP8_PB_WO"), (128, 128), "_scale", lambda grid: grid[:, None, :, None]),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, ALL), "_scale", torch.Tensor.float),
}


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-3)


def load(folder, **options):
    return load_fp8_model(folder, dtype=torch.float32, **options)


def fp8_count(model):
    return sum(weight.numel() for weight in model.parameters() if weight.dtype == E4M3)


def rewrite(folder, tensors=None, **config):
    if tensors is not None:
        merged = load_file(folder / "model.safetensors") | tensors
        save_file(
            {k: v.clone() for k, v in merged.items() if v is not None}, folder / "model.safetensors", {"format": "pt"}
        )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.fixture
def write_layout(make_model, plain_dequantize, tmp_path):
    """Gives the FP8 folder, the unquantized model that it stands for, and the count of FP8 weights."""

    def write(layout, model_type="llama", fused=False):
        config, block, suffix, store = LAYOUTS[layout]
        for name in ("fp8", "unquantized"):
            make_model(model_type).save_pretrained(tmp_path / name, save_original_format=not fused)
        stored, unquantized = {}, {}
        for name, weight in load_file(tmp_path / "fp8/model.safetensors").items():
            is_matrix = name.endswith(("_proj.weight", "_proj")) or (".experts." in name and not name.endswith("bias"))
            if is_matrix and "layers.0.self_attn" not in name:
                shape = (
                    *weight.shape[:-2],
                    *(math.ceil(n / side) for n, side in zip(weight.shape[-2:], block, strict=True)),
                )
                stored[name], stored[name + suffix] = (
                    (weight * 500).clamp(-448, 448).to(E4M3),
                    store(torch.rand(shape) / 500 + 1e-4),
                )
                unquantized[name] = plain_dequantize(stored[name], stored[name + suffix].view(shape), block)
                if suffix == "_scale":
                    stored[name.replace(".weight", ".input_scale")] = torch.ones(1)
        rewrite(tmp_path / "fp8", stored, quantization_config=config)
        rewrite(tmp_path / "unquantized", unquantized)
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "unquantized")
        return tmp_path / "fp8", reference, sum(weight.numel() for weight in unquantized.values())

    return write


@pytest.mark.parametrize(
    ("layout", "model_type", "fused"),
    [(layout, model_type, False) for layout in LAYOUTS for model_type in ("llama", "qwen3_moe")]
    + [
        ("block", "mixtral", False),
        ("block", "qwen3_moe", True),
        ("mxfp8", "qwen3_moe", True),
        ("block", "gpt_oss", True),
    ],
)
def test_each_layout_loads_exactly_and_saves_as_blocks(
    write_layout, logits, device, tmp_path, layout, model_type, fused
):
    folder, reference, count = write_layout(layout, model_type, fused)
    model = load(folder, device=device)
    assert fp8_count(model) == count
    close(logits(model).cpu(), logits(reference))

    model.save_pretrained(tmp_path / "again")
    config = json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]
    assert (config["quant_method"], len(config["weight_block_size"])) == ("fp8", 2)
    saved, first = (load_file(path / "model.safetensors") for path in (tmp_path / "again", folder))
    assert {n for n in saved if not n.endswith("_scale_inv")} == {n for n in first if "_scale" not in n}
    for loaded in (model, load(tmp_path / "again")):
        torch.testing.assert_close(dequantize_model(loaded).cpu().state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "mamba", "mixtral", "qwen2_moe", "gpt_oss"])
def test_an_ordinary_checkpoint_is_quantized_as_a_model_would_be(make_model, logits, tmp_path, model_type):
    make_model(model_type).save_pretrained(tmp_path, max_shard_size="100KB")
    model, expected = load(tmp_path), quantize_model(make_model(model_type))
    assert (fp8_count(model), model.training, model.name_or_path) == (fp8_count(expected), False, str(tmp_path))
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("block", [(1, 32), (128, 128)])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
def test_a_quantized_model_saves_in_shards_and_loads(make_model, logits, tmp_path, model_type, block):
    model = quantize_model(make_model(model_type), block_size=block)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, transformers fetches kernels of its own")
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_plain_transformers_reads_what_we_save(make_model, logits, tmp_path, model_type):
    model = quantize_model(make_model(model_type, intermediate_size=192))
    model.save_pretrained(tmp_path)
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    close(logits(plain), logits(model))


@pytest.mark.parametrize(("targets", "stays_fp8"), [("all-linear", False), (["q_proj"], True)])
def test_a_merged_model_saves_as_what_it_now_is(make_model, add_lora, logits, tmp_path, targets, stays_fp8):
    merged = add_lora(quantize_model(make_model()), target_modules=targets).merge_and_unload()
    merged.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()).get("quantization_config")
    assert "model.layers.0.self_attn.q_proj" in config["modules_to_not_convert"] if stays_fp8 else config is None
    loaded = load(tmp_path) if stays_fp8 else transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(merged))


def test_the_stored_sample_still_opens():
    folder = Path(__file__).with_name("samples") / "block-layout"
    close(
        load(folder)(torch.tensor([[5, 17, 80, 33]])).logits[0, -1],
        torch.tensor(json.loads((folder / "logits.json").read_text())),
    )


def test_options_of_loading(make_model, tmp_path):
    original = make_model()
    original.generation_config.max_length = 11
    original.save_pretrained(tmp_path)
    model = load_fp8_model(tmp_path, dtype="bfloat16", block_size=(8, 16), skip=["mlp"], attn_implementation="eager")
    layer = model.model.layers[0]
    assert (layer.self_attn.q_proj.block_size, layer.mlp.up_proj.weight.dtype) == ((8, 16), torch.bfloat16)
    assert (model.config._attn_implementation, model.generation_config.max_length) == ("eager", 11)
    judge = load(tmp_path, model_class=transformers.AutoModelForSequenceClassification)
    assert judge(torch.tensor([[3, 4]])).logits.isfinite().tolist() == [[True, True]]


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({UP + "_scale_inv": None}, {}, f"{UP}: it is torch.float8_e4m3fn, and its scale .* is missing"),
        ({UP + "_scale_inv": torch.ones(4, 1)}, {}, rf"{UP}: its scales have the shape \[4, 1\]"),
        ({UP + "_scale_inv": torch.full((2, 1), math.nan)}, {}, f"{UP}: it has scales that are NaN"),
        ({UP + "_zero_point": torch.ones(1)}, {}, f"{UP}: it has a zero point"),
        ({UP: torch.ones(208, 64)}, {}, f"{UP}: it has scales, but is torch.float32"),
        ({UP: torch.ones(200, 64).to(E4M3)}, {}, rf"{UP}: the checkpoint gives it \[200, 64\]"),
        ({UP: None, UP + "_scale_inv": None}, {}, f"{UP}: it is missing"),
        ({"model.norm.weight": None}, {}, "model.norm.weight: it is missing"),
        ({}, {"quantization_config": None}, "has no `quantization_config`"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "`quant_method` is 'awq'"),
        ({}, {"quantization_config": blocks([0, 1])}, "quantization_config: `block_size` must be"),
        ({}, {"quantization_config": compressed("channel", type="int")}, "8-bit ints, not symmetric FP8"),
    ],
)
def test_a_damaged_checkpoint_names_its_fault(write_layout, tensors, config, message):
    folder, _, _ = write_layout("block")
    rewrite(folder, tensors, **config)
    with pytest.raises((TypeError, ValueError), match=message):
        load(folder)


def test_a_missing_expert_is_refused(write_layout):
    folder, _, _ = write_layout("block", "qwen3_moe")
    name = "model.layers.0.mlp.experts.2.up_proj.weight"
    rewrite(folder, {name: None, name + "_scale_inv": None})
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.gate_up_proj: "):
        load(folder)


def test_damaged_files_are_named(make_model, tmp_path):
    make_model().save_pretrained(tmp_path, max_shard_size="100KB")
    shard, index = min(tmp_path.glob("model-*")), tmp_path / "model.safetensors.index.json"
    for damage, message in (
        (lambda: shard.write_bytes(shard.read_bytes()[:-9]), f"{shard.name} cannot be read"),
        (shard.unlink, f"{shard.name} is missing"),
        (lambda: index.write_text('{"weight_map": {"a": "../b"}}'), "not in the same folder"),
        (lambda: index.write_text("{"), "index.json is not valid JSON"),
        (index.unlink, "has no model.safetensors"),
        ((tmp_path / "config.json").unlink, "has no config.json"),
    ):
        damage()
        with pytest.raises((OSError, ValueError), match=message):
            load(tmp_path)


def test_pickles_are_read_as_tensors_only(make_model, logits, tmp_path):
    model = make_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(load(tmp_path)), logits(quantize_model(model)))
    torch.save({"a": pickle.PickleError()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="cannot be read as plain tensors"):
        load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("is_spilled", "most"), [(False, 0.5), (True, 0.12)])
def test_loading_stays_below_the_size_of_the_checkpoint(make_model, tmp_path, is_spilled, most):
    make_model().save_pretrained(tmp_path / "small")
    make_model(hidden_size=512, intermediate_size=1024, num_hidden_layers=32).save_pretrained(tmp_path / "large")
    script = """
import re, sys
from elbowroom.fp8_kernels import load_fp8_model
for folder in sys.argv[2:]:
    model = load_fp8_model(folder, offload_dir=sys.argv[1] or None)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    arguments = tmp_path / "spilled" if is_spilled else "", tmp_path / "small", tmp_path / "large"
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    before, after = (int(kilobytes) * 1024 for kilobytes in output.split())
    assert after - before < most * (tmp_path / "large/model.safetensors").stat().st_size


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
def test_a_spilled_model_has_the_same_weights_and_leaves_no_file(make_model, tmp_path, device, model_type):
    make_model(model_type, hidden_size=256, intermediate_size=512, vocab_size=256).bfloat16().save_pretrained(tmp_path)
    spilled, plain = (load(tmp_path, device=device, offload_dir=folder) for folder in (tmp_path / "spilled", None))
    assert spilled.device.type == "cpu"
    values = ({name: value.float().cpu() for name, value in model.state_dict().items()} for model in (spilled, plain))
    torch.testing.assert_close(*values, atol=0, rtol=0)
    assert not list((tmp_path / "spilled").iterdir())


def test_saving_honours_a_given_state_dict_over_an_earlier_model(make_model, tmp_path):
    make_model().save_pretrained(tmp_path)
    model = quantize_model(make_model())
    given = model.state_dict() | {"model.norm.weight": torch.full((64,), 2.0)}
    model.save_pretrained(tmp_path, state_dict=given, max_shard_size="50KB")
    torch.testing.assert_close(load(tmp_path).state_dict(), given, atol=0, rtol=0)


def test_a_parameter_that_is_named_like_an_unused_scale_is_read(write_layout, caplog):
    folder, _, _ = write_layout("block")
    rewrite(folder, {"model.altup.correct_output_scale": torch.ones(2), "model.attn.k_scale": torch.ones(1)})
    load(folder)
    assert re.search(r"does not use 1 tensors .* such as model\.altup\.correct_output_scale", caplog.text)


def test_stacked_experts_are_saved_with_a_warning(make_model, tmp_path, caplog):
    for model_type, is_warned in (("mixtral", False), ("gpt_oss", True)):
        quantize_model(make_model(model_type)).save_pretrained(tmp_path / model_type)
        assert ("may drop their scales" in caplog.text) == is_warned


def test_settings_of_the_config(make_model, tmp_path):
    make_model().save_pretrained(tmp_path)
    judge = load(tmp_path, model_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    assert judge.score.out_features == 1
    with pytest.raises(TypeError, match="`device_map` is neither"):
        load(tmp_path, device_map="auto")


def test_modelopts_own_file_stands_for_a_quantization_config(write_layout, logits):
    folder, reference, _ = write_layout("modelopt")
    rewrite(folder, {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}, quantization_config=None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    close(logits(load(folder)), logits(reference))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(ValueError, match="`quant_algo` is NVFP4"):
        load(folder)


def test_a_scale_that_would_not_be_applied_is_refused(write_layout):
    folder, _, _ = write_layout("modelopt")
    rewrite(folder, {UP.replace("weight", "pre_quant_scale"): torch.ones(64)})
    with pytest.raises(ValueError, match=r"pre_quant_scale.*would not apply it"):
        load(folder)


def test_mxfp4_experts_load_exactly_and_save(make_model, logits, device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (reference := make_model("gpt_oss", intermediate_size=96)).save_pretrained(tmp_path / "packed")
    stored = {}
    for name, weight in reference.named_parameters():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, codes.shape[:3], dtype=torch.uint8)
            stored |= {name: None, f"{name}_blocks": codes, f"{name}_scales": scales}
            weight.data.copy_(convert_moe_packed_tensors(codes, scales))
    rewrite(tmp_path / "packed", stored, quantization_config={"quant_method": "mxfp4"})
    model = load(tmp_path / "packed", device=device)
    assert fp8_count(model) == sum(weight.numel() for weight in reference.parameters() if weight.ndim == 3)
    close(logits(model).cpu(), logits(reference))
    model.save_pretrained(tmp_path / "again")
    close(logits(load(tmp_path / "again")), logits(reference))
