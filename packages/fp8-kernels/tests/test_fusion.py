"""Fused LoRA against peft's own forward and autograd."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from elbowroom.fp8_kernels import fuse_lora, quantize_model
from elbowroom.fp8_kernels.lora import fusion


class MLP(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)
        self.inside = inside

    def forward(self, x):
        return self.down_proj(self.inside(self.gate_proj(x), self.up_proj(x)))


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-3)


@pytest.fixture
def calls(monkeypatch):
    """For each fused call, "mlp" or the number of projections."""
    seen, project, gated_mlp = [], fusion.project, fusion.gated_mlp
    monkeypatch.setattr(fusion, "project", lambda x, parts: seen.append(len(parts)) or project(x, parts))
    monkeypatch.setattr(fusion, "gated_mlp", lambda *parts: seen.append("mlp") or gated_mlp(*parts))
    return seen


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize(
    ("model_type", "shape", "options", "in_a_layer"),
    [
        ("llama", {}, {}, [3, 1, "mlp"]),
        ("llama", {"hidden_act": "gelu"}, {"lora_dropout": 0.3, "use_rslora": True}, [3, 1, "mlp"]),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"bias": "all", "lora_bias": True}, [3, 1, "mlp"]),
        ("gemma2", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}, [2, "mlp"]),
        ("llama", {"hidden_act": "relu"}, {}, [3, 1, 1, 1, 1]),
        ("phi3", {}, {}, [1, 1, 1, 1]),
        ("llama", {}, {"use_dora": True}, []),
    ],
)
def test_loss_and_gradients_are_pefts(
    make_model, add_lora, gradients, calls, device, fp8, model_type, shape, options, in_a_layer
):
    base = make_model(model_type, **shape).to(device)
    model = add_lora(quantize_model(base) if fp8 else base, **options).train()
    expected = gradients(model)
    with fuse_lora(model):
        close(gradients(model), expected)
    assert calls == in_a_layer * 2

    calls.clear()
    torch.testing.assert_close(gradients(model), expected, atol=0, rtol=0)
    assert not calls
    assert not any(module._forward_hooks or "forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_near_to_float32_as_peft_is(make_model, add_lora, gradients, device, autocast):
    model = add_lora(quantize_model(make_model().to(device, torch.bfloat16)))
    exact = gradients(copy.deepcopy(model).float())

    def error():
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            got = gradients(model.float() if autocast else model)
        assert got["logits"].dtype == torch.bfloat16
        return sum((got[name] - exact[name]).norm() / exact[name].norm() for name in exact)

    plain = error()
    fuse_lora(model)
    assert error() < 1.5 * plain


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing_and_dropout(make_model, add_lora, logits, device, reentrant):
    def run(model):
        torch.manual_seed(3)
        logits(model).square().mean().backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    model = add_lora(quantize_model(make_model().to(device)), lora_dropout=0.2).train()
    expected, base = run(copy.deepcopy(model)), model.get_base_model()
    enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    base.enable_input_require_grads()
    fuse_lora(model)
    close(run(model), expected)


def test_backward_keeps_under_half_as_much(make_model, add_lora, saved_bytes):
    mlp = add_lora(quantize_model(make_model().bfloat16())).get_base_model().model.layers[0].mlp
    x = torch.randn(50, 64, dtype=torch.bfloat16, requires_grad=True)
    plain = saved_bytes(mlp, lambda: mlp(x))
    fuse_lora(mlp)
    assert saved_bytes(mlp, lambda: mlp(x)) == 50 * ((64 + 2 * 208) * 2 + 3 * 4 * 4) < plain / 2


def test_later_changes_to_the_adapters_are_followed(make_model, add_lora, logits):
    plain = add_lora(quantize_model(make_model())).eval()
    plain.add_adapter("other", peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False))
    fused = copy.deepcopy(plain)
    fuse_lora(fused)
    ids = torch.tensor([[3, 4], [5, 6]])
    close(*(model(input_ids=ids, adapter_names=["other", "default"]).logits for model in (fused, plain)))
    for change in (
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.set_adapter("other"),
        lambda model: model.set_adapter(["default", "other"]),
        lambda model: model.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *io: io[2] * 2),
        lambda model: model.merge_adapter(),
    ):
        for model in (fused, plain):
            change(model.base_model)
        close(logits(fused), logits(plain))
    close(logits(fused.merge_and_unload()), logits(plain.merge_and_unload()))


@pytest.mark.parametrize(
    ("inside", "is_fused"),
    [
        (lambda gate, up: up * F.gelu(gate, approximate="tanh"), True),
        (lambda gate, up: F.silu(up) * gate, False),
        (lambda gate, up: F.silu(gate.clamp(max=10)) * up, False),
        (lambda gate, up: F.dropout(F.silu(gate) * up, 0.1), False),
        (lambda gate, up: F.silu(gate) * up * 1.001, False),
    ],
)
def test_an_mlp_is_known_by_what_it_computes(add_lora, inside, is_fused):
    assert fuse_lora(add_lora(MLP(inside))).mlps == (["base_model.model"] if is_fused else [])


def test_projections_of_other_inputs_or_of_none(add_lora):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q_proj, self.k_proj, self.v_proj = (nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            query = self.q_proj(x).clamp_(max=0.5)
            return query * self.k_proj(x.flip(0))

    model, x = add_lora(quantize_model(Attention())), torch.randn(3, 16, requires_grad=True)
    leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    expected = torch.autograd.grad(model(x).sum(), leaves, allow_unused=True)
    assert fuse_lora(model).attentions == ["base_model.model"]
    close(torch.autograd.grad(model(x).sum(), leaves, allow_unused=True), expected)


def test_a_fused_model_compiles(make_model, add_lora, gradients):
    model = add_lora(quantize_model(make_model(num_hidden_layers=1)))
    expected = gradients(model)
    fuse_lora(model)
    torch.compiler.reset()
    model.get_base_model().model.layers[0].compile(fullgraph=True, backend="aot_eager")
    close(gradients(model), expected)


def test_misuse_is_refused(make_model, add_lora):
    with pytest.raises(ValueError, match=r"after `peft\.get_peft_model`"):
        fuse_lora(make_model())
    model = add_lora(make_model())
    fuse_lora(model)
    with pytest.raises(ValueError, match="fused already"):
        fuse_lora(model)
