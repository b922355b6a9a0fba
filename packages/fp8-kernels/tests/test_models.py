"""FP8 layers, and whole models quantized in place."""

import copy
import io
import math

import pytest
import torch
from torch import nn

from elbowroom.fp8_kernels import FP8Linear, dequantize_model, quantize_model

E4M3 = torch.float8_e4m3fn
MODEL_TYPES = [
    "llama",
    "qwen2",
    "gemma2",
    "phi3",
    "falcon",
    "gpt2",
    "mamba",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "gpt_oss",
]


def fp8_names(model):
    return {name for name, weight in model.named_parameters() if weight.dtype == E4M3}


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_layer_passes_its_own_block_size(device, plain_dequantize):
    linear = nn.Linear(48, 192, device=device)
    layer = FP8Linear.from_linear(linear, (96, 48))  # A 2 x 1 grid alone would imply blocks of 128.
    weight, x = plain_dequantize(layer.weight, layer.weight_scale_inv, (96, 48)), torch.randn(3, 48, device=device)
    torch.testing.assert_close(layer(x), x @ weight.T + linear.bias)
    assert 0 < (weight - linear.weight).norm() < 0.04 * weight.norm()

    fresh = FP8Linear(48, 192, device=device, block_size=(96, 48))
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x), layer(x))
    fresh.quantize_input = True
    assert 0 < (fresh(x) - layer(x)).norm() < 0.05 * layer(x).norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(200, 16)}, "0.weight: the layer holds torch.float8_e4m3fn"),
        ({"weight_scale_inv": None}, "0.weight: `scale_inv` is missing"),
        ({"weight_scale_inv": torch.ones(200, 1)}, "0.weight: `scale_inv` has the shape"),
        ({"weight_scale_inv": torch.ones(2, 1, dtype=torch.uint8)}, "0.weight: the layer holds scales of"),
    ],
)
def test_loading_what_does_not_fit_changes_nothing(change, message):
    model = nn.Sequential(FP8Linear(16, 200))
    given = FP8Linear.from_linear(nn.Linear(16, 200)).state_dict() | change
    with pytest.raises((TypeError, ValueError), match=message):
        model.load_state_dict({f"0.{name}": value for name, value in given.items() if value is not None}, strict=False)
    assert not model[0].dequantize().any()


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.double().float()])
def test_casts_leave_weights_and_scales_alone(make_model, logits, device, cast):
    model = quantize_model(make_model("qwen2_moe"))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    dtype = cast(model.to(device)).dtype
    for name, weight in model.state_dict().items():
        kept = before[name].dtype == E4M3 or name.endswith("_scale_inv")
        assert (weight.dtype, weight.device.type) == (before[name].dtype if kept else dtype, device)
        assert torch.equal(weight.cpu().float(), before[name].to(weight.dtype).float())
    assert logits(model).dtype == model.model.layers[0].self_attn.q_proj.compute_dtype == dtype


@pytest.mark.parametrize("block", [(1, 32), (128, 128)])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_model_computes_what_its_dequantized_weights_do(
    make_model, dequantized_copy, gradients, device, model_type, block
):
    model = quantize_model(make_model(model_type).to(device), block_size=block)
    reference = dequantized_copy(make_model(model_type).to(device), model)
    assert len(fp8_names(model)) >= 2
    torch.testing.assert_close(gradients(model), gradients(reference), atol=2e-5, rtol=1e-3)

    dequantize_model(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in reference.modules()]
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)
    assert not hasattr(model.config, "quantization_config")


def test_what_stays_unquantized(make_model):
    model = quantize_model(
        make_model("qwen2_moe", num_hidden_layers=11), skip=["layers.1", "self_attn", "*_expert.up_*"]
    )
    inside = (
        "experts.gate_up_proj",
        "experts.down_proj",
        "shared_expert.gate_proj.weight",
        "shared_expert.down_proj.weight",
    )
    assert fp8_names(model) == {f"model.layers.{n}.mlp.{name}" for n in range(11) if n != 1 for name in inside}
    assert model.config.quantization_config["weight_block_size"] == [1, 32]
    assert {"lm_head", "model.layers.1.mlp.experts"} < set(model.config.quantization_config["modules_to_not_convert"])
    assert not any(
        "score" in name for name in fp8_names(quantize_model(make_model(auto="AutoModelForSequenceClassification")))
    )


def test_weights_that_are_tied_or_read_directly_stay_unquantized():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called, self.first, self.second = (nn.Linear(16, 16) for _ in range(4))
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.called(x.view(-1, self.called.weight.shape[1])) @ self.read.weight.float()

    assert fp8_names(quantize_model(Reader())) == {"called.weight"}


def test_memory_falls_to_little_over_half_of_bfloat16(make_model):
    layers = make_model(hidden_size=256, intermediate_size=512).bfloat16().model.layers
    before = sum(weight.untyped_storage().nbytes() for weight in layers.parameters())
    quantize_model(layers)
    assert sum(weight.untyped_storage().nbytes() for weight in layers.parameters()) < 0.57 * before


def test_a_refusal_leaves_the_model_as_it_was(make_model):
    model = make_model()
    with pytest.raises(ValueError, match="`skip` has 'donw_proj'"):
        quantize_model(model, skip=["donw_proj"])
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = math.nan
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.up_proj.weight: it has values that are NaN"):
        quantize_model(model)
    assert not fp8_names(model)
    with pytest.raises(ValueError, match="weight: it is on the meta device"):
        quantize_model(nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match="ReLU has no linear layer"):
        quantize_model(nn.ReLU())


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_stand_alone(make_model, logits, model_type, duplicate):
    model = quantize_model(make_model(model_type))
    reference = duplicate(model)
    assert torch.equal(logits(reference), logits(model))
    assert (reference.half().dtype, model.dtype) == (torch.float16, torch.float32)


def test_a_model_generates_and_compiles(make_model, dequantized_copy, logits, device):
    model = quantize_model(make_model().to(device))
    reference, prompt = dequantized_copy(make_model().to(device), model), torch.tensor([[5, 6, 7]], device=device)
    assert torch.equal(*(net.generate(prompt, max_new_tokens=8, do_sample=False) for net in (model, reference)))
    torch.compiler.reset()
    torch.testing.assert_close(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(reference))


def test_a_model_that_shares_the_config_is_not_marked(make_model):
    model = make_model()
    other = type(model)(model.config)
    quantize_model(model)
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config
