"""One rank of test_models.py's run: prints the name of each wrapper under which offloading changed nothing."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from elbowroom.offload_activations import get_act_offloading_ctx_manager


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def gradients(model, context):
    model.zero_grad()
    with context:
        loss = model(torch.randn(32, 64, generator=torch.Generator().manual_seed(dist.get_rank()))).square().sum()
    loss.backward()
    return [getattr(weight.grad, "to_local", weight.grad.clone)().clone() for weight in model.parameters()]


def main(store, rank):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp2", sharded)):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(4))))
        manager = get_act_offloading_ctx_manager(model, warn_if_no_head=False, device_budget=0)
        expected = gradients(model, contextlib.nullcontext())
        for _ in range(2):
            torch.testing.assert_close(gradients(model, manager), expected, rtol=0, atol=0)
        assert manager.stats.offloaded_bytes >= 2 * 8 * 32 * 64 * 4
        print(name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
