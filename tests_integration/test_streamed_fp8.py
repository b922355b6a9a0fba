"""FP8 weights and their scales, streamed."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from elbowroom.fp8_kernels import fuse_lora, quantize_model
from elbowroom.offload_activations import OffloadActivations
from elbowroom.offload_weights import stream_weights

IDS = torch.arange(2, 42).view(2, 20)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def quantized(kind, device):
    torch.manual_seed(0)
    shape = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    quantize_model(model)
    return model.requires_grad_(False).eval()


@pytest.mark.parametrize(("kind", "budget"), [("llama", "300KiB"), ("mixtral", "2MiB")])
def test_it_generates_and_saves_as_when_resident(tmp_path, kind, budget, device):
    model, resident = quantized(kind, device), quantized(kind, device)
    stats = stream_weights(model, budget=budget).stats
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    same(*(each.generate(IDS.to(device), **options).logits for each in (model, resident)))
    assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes
    for name, each in (("ours", model), ("resident", resident)):
        each.save_pretrained(tmp_path / name)
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "resident"))
    same(*({name: each.float() for name, each in tensors.items()} for tensors in (ours, theirs)))


@pytest.mark.parametrize("fused", [False, True])
def test_lora_trains_as_when_resident_with_activations_offloaded_too(fused, device):
    def step(model):
        (loss := model(IDS.to(device), labels=IDS.to(device), use_cache=False).loss).backward()
        return [loss, *(each.grad for each in model.parameters() if each.requires_grad)]

    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
    model, resident = (get_peft_model(quantized("llama", device), config) for _ in range(2))
    for each in (model, resident) if fused else ():
        fuse_lora(each)
    stats = stream_weights(model, budget="400KiB").stats
    with OffloadActivations(device_budget=2**16) as manager:
        got = step(model)
    same(got, step(resident))
    assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes
    assert manager.stats.offloaded_bytes
