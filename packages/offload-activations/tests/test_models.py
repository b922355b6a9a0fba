"""Real architectures, with what people train them with."""

import contextlib
import copy
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from elbowroom.offload_activations import get_act_offloading_ctx_manager

PLAIN = contextlib.nullcontext()


def step(model, context, inside=False, autocast=False):
    device = next(model.parameters()).device
    torch.manual_seed(1)
    ids = torch.randint(96, (2, 24)).to(device)
    model.zero_grad()
    # A GPU's fused attention sums its gradients in no fixed order.
    with sdpa_kernel(SDPBackend.MATH) if device.type == "cuda" else PLAIN:
        with context:
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters()]


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "lora", "gpt2", "mixtral"])
def test_a_step_is_bit_equal(make_model, device, same, architecture, autocast):
    options = {"experts_implementation": "eager"} if architecture == "mixtral" else {}
    model = (with_lora(make_model()) if architecture == "lora" else make_model(architecture, **options)).to(device)
    expected, manager = (
        step(model, PLAIN, autocast=autocast),
        get_act_offloading_ctx_manager(model, device_budget=30_000),
    )
    for inside in (False, True):
        same(step(model, manager, inside, autocast), expected)
    assert manager.stats.offloaded_bytes > 2 * manager.stats.kept_bytes


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing_only_the_inputs_move(make_model, eager, device, same, reentrant, inside):
    model = make_model(attention_dropout=0.1).to(device)
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    moved = []
    model.model.norm.register_forward_pre_hook(lambda *_: eager.__enter__().__exit__())
    model.model.norm.register_forward_pre_hook(lambda *_: moved.append(eager.stats.offloaded_bytes))
    same(step(model, eager, inside), step(model, PLAIN))
    one_input = 2 * 24 * 64 * 4
    assert moved[0] == 2 * one_input  # the first layer's is the embeddings, which the model still holds
    assert eager.stats.offloaded_bytes <= 8 * one_input + 2 * 24 * 96 * 4 * 1.1


@pytest.mark.parametrize("fullgraph", [True, False])
def test_torch_compile(eager, device, same, fullgraph):
    if fullgraph and device == "cpu" and shutil.which(os.environ.get("CXX", "g++")) is None:
        pytest.skip("Inductor needs a C++ compiler")

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.lm_head = nn.Linear(64, 361), nn.Linear(361, 64)

        def forward(self, x):
            hidden = self.first(x).sin()
            if not fullgraph:
                torch._dynamo.graph_break()
            return self.lm_head(hidden * hidden.softmax(1)).tanh().sum()

    torch.compiler.reset()
    model, x = Block().to(device), torch.randn(40, 64, device=device)
    manager = get_act_offloading_ctx_manager(model, device_budget=0)
    compiled = torch.compile(model, fullgraph=fullgraph, backend="inductor" if fullgraph else "aot_eager")
    expected = torch.autograd.grad(compiled(x), list(model.parameters()))
    with manager:
        loss = compiled(x)
    same(torch.autograd.grad(loss, list(model.parameters())), expected)
    assert manager.stats.offloaded_tensors > 0


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        assert [rank.communicate(timeout=240)[0].split()[-2:] for rank in ranks] == [["ddp", "fsdp2"]] * 2
    finally:
        for rank in ranks:
            rank.kill()


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora, lambda model: Wrapper(with_lora(model))])
def test_the_head_is_left_alone(make_model, caplog, wrap):
    model = make_model()
    manager = get_act_offloading_ctx_manager(wrap(model), device_budget=0)
    model.requires_grad_(True)
    for module, moves in ((model.lm_head, False), (model.model.norm, True)):
        with manager:
            out = module(torch.randn(50, 64, requires_grad=True) * 2)
        assert (manager.stats.offloaded_tensors > 0) == moves
        out.sum().backward()
    assert "no output head" not in caplog.text


def test_hooks_do_not_pile_up_and_the_model_still_pickles(make_model):
    model = make_model()
    managers = [get_act_offloading_ctx_manager(model) for _ in range(3)]
    torch.save(model, io.BytesIO())
    clone = copy.deepcopy(model)
    get_act_offloading_ctx_manager(clone)
    assert [
        (len(candidate.lm_head._forward_pre_hooks), len(candidate.lm_head._forward_hooks))
        for candidate in (model, clone)
    ] == [(1, 1)] * 2
    managers[0].close()
    assert model.lm_head._forward_pre_hooks
    managers[-1].close()
    assert not model.lm_head._forward_pre_hooks | model.lm_head._forward_hooks


@pytest.mark.parametrize("warn", [True, False])
def test_a_model_with_no_head(caplog, warn):
    get_act_offloading_ctx_manager(nn.Sequential(nn.Linear(2, 2)), warn_if_no_head=warn)
    assert ("Sequential has no output head" in caplog.text) == warn
