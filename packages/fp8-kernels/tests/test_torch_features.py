"""FP8 layers under forward-mode AD and DistributedDataParallel."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from elbowroom.fp8_kernels import dequantize_model, quantize_model


@pytest.fixture
def model():
    torch.manual_seed(0)
    return quantize_model(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32)))


@pytest.mark.parametrize("has_grad", [True, False])
def test_a_tangent_passes_through(model, device, has_grad):
    unquantized = dequantize_model(copy.deepcopy(model.to(device)))
    x, tangent = torch.randn(2, 3, 32, device=device)
    with torch.set_grad_enabled(has_grad):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, tangent)
            got, expected = (tuple(forward_ad.unpack_dual(network(dual))) for network in (model, unquantized))
        assert_close(got, expected)
        assert_close(torch.func.jvp(model, (x,), (tangent,)), expected)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_ddp_over_gloo(model, tmp_path, caplog, is_adapted):
    if is_adapted:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    alone, x = copy.deepcopy(model), torch.randn(3, 32)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for network in (nn.parallel.DistributedDataParallel(model), alone):
            network(x).sum().backward()
        gc.collect()  # If DDP outlived the group, it would free that with the GIL held, and might deadlock.
    finally:
        dist.destroy_process_group()
    assert_close(*([w.grad for w in network.parameters() if w.requires_grad] for network in (model, alone)))
    assert "every rank must already hold the same ones" in caplog.text
