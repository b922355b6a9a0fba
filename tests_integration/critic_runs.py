"""A value head in a plain PyTorch loop, with savers, held to the same loop without them."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model

from elbowroom.fp8_kernels import quantize_model
from elbowroom.memory_utils import MicroBatcher
from elbowroom.offload_activations import OffloadActivations
from elbowroom.offload_weights import stream_weights
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead, create_reference_model
from measures import Rises, assert_same_result, assert_saved_memory, resident_bytes

SAVERS = ("stream", "offload", "checkpoint", "pieces")
IDS = torch.arange(96).view(6, 16) % 37 + 3


def backbone(folder, names, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).to(device)
    if "fp8" in names:
        quantize_model(model)
    torch.manual_seed(0)
    adapter = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, adapter) if "lora" in names else model


def run(folder, names, device):
    seen = SimpleNamespace(gradients=[], rises=Rises(device))
    model = AutoModelForCausalLMWithValueHead.from_pretrained(backbone(folder, names, device), summary_dropout_prob=0)
    handle = stream_weights(model, budget="700KiB") if "stream" in names else None
    reference = create_reference_model(model, num_shared_layers=3) if "reference" in names else None
    if "checkpoint" in names:
        model.train().gradient_checkpointing_enable()
    trained = [each for each in model.parameters() if each.requires_grad]
    wrapped, ids = model, IDS.to(device)
    if dist.is_initialized():
        wrapped, ids = torch.nn.parallel.DistributedDataParallel(model, init_sync=False), ids - dist.get_rank()
    batcher = MicroBatcher(wrapped, max_size=2 if "pieces" in names else None)
    offloader, optimizer = OffloadActivations(device_budget=2**14), torch.optim.SGD(trained, lr=1e-3)

    def loss(ids):
        anchor = 1.0 if reference is None else reference(ids, use_cache=False)[0]
        seen.rises.forward()
        with offloader if "offload" in names else contextlib.nullcontext():
            logits, _, values = wrapped(ids, use_cache=False)
        seen.rises.backward()
        return (values - 1).square().mean() + (logits * anchor).mean()

    for _ in range(2):
        seen.loss = batcher.backward(ids, loss)
        seen.gradients.append([each.grad.clone() for each in trained])
        optimizer.step()
        optimizer.zero_grad()
    seen.weight_bytes = resident_bytes(*filter(None, (model, reference))) + (handle.stats.window_bytes if handle else 0)
    seen.wide_bytes = 4 * sum(each.numel() for each in model.parameters())
    seen.offloaded_bytes = offloader.stats.offloaded_bytes
    return seen


def check(folder, names, device):
    got, plain = (run(folder, own, device) for own in (names, [name for name in names if name not in SAVERS]))
    assert_same_result(got, plain, names, device)
    assert_saved_memory(got, plain, names, device)
    assert plain.weight_bytes < 1.3 * plain.wide_bytes  # with a reference, which has one layer of four to itself
