"""Kernels from the Hub, in every package that loads a model. Only their download is stood in for."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from elbowroom.fp8_kernels import load_fp8_model
from elbowroom.offload_weights import load_streamed
from elbowroom.valuehead import AutoModelForCausalLMWithValueHead
from grpo_runs import run

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
IDS = torch.tensor([[4, 5, 6]])


class SiluWithNoBackward(torch.nn.Module):
    has_backward = False

    def forward(self, input):
        return torch.nn.functional.silu(input.detach())


@pytest.fixture
def hub(monkeypatch):
    """Gives a function that puts the Hub on or off line. Online, it has that one kernel."""
    kernels = pytest.importorskip("kernels")

    def connect(is_online):
        def load(repository):
            if not is_online:
                raise ValueError(f"{repository} is not available")
            if repository.layer_name != "Silu":
                raise FileNotFoundError
            return SiluWithNoBackward

        monkeypatch.setattr(kernels.LayerRepository, "load", load)

    return connect


def load_with_kernels(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", use_kernels=True)
    assert has_no_backward(model)
    return model


def has_no_backward(model):
    (activation, *_) = (module for name, module in model.named_modules() if name.endswith("act_fn"))
    return not activation(torch.ones(1, device="cuda", requires_grad=True)).requires_grad


def without_gradient(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]


LOADERS = {
    "fp8-kernels": lambda folder, **options: load_fp8_model(
        folder, device="cuda", skip=["*.layers.[123].*"], **options
    ),
    "offload-weights": lambda folder, **options: load_streamed(folder, budget="1MiB", device="cuda", **options),
    "valuehead": lambda folder, **options: (
        AutoModelForCausalLMWithValueHead.from_pretrained(folder, device_map="cuda", **options).pretrained_model
    ),
}


@pytest.mark.parametrize("package", LOADERS)
def test_a_loader_fetches_kernels_only_when_asked(hub, folder, package):
    hub(is_online=False)
    model = LOADERS[package](folder).train().eval()
    assert (model.use_kernels, has_no_backward(model)) == (False, False)
    hub(is_online=True)
    assert has_no_backward(LOADERS[package](folder, use_kernels=True))


@pytest.mark.parametrize("names", [[], ["stream"]])
def test_the_trainer_loads_offline_and_fetches_no_kernel(hub, folder, names):
    hub(is_online=False)
    assert not run(folder, ["lora", *names], "cuda", max_steps=1).trainer.model.use_kernels


def test_a_model_that_was_loaded_on_the_cpu_trains_offline(hub, folder):
    hub(is_online=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).cuda()
    AutoModelForCausalLMWithValueHead.from_pretrained(model)(IDS.cuda())[2].sum().backward()
    assert all(each.any() for each in run(model, [], "cuda", max_steps=1).gradients[0])


@pytest.mark.parametrize("given", ["by name", "as an object"])
def test_every_adapter_gets_the_gradient_that_it_gets_with_no_kernels(hub, folder, given):
    class GoesToEvalMode(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            assert has_no_backward(model.eval()) == model.use_kernels

    hub(is_online=True)
    source, options = folder, {"model_init_kwargs": {"use_kernels": True}}
    if given == "as an object":
        source, options = load_with_kernels(folder), {}
    got = run(source, ["lora"], "cuda", [GoesToEvalMode()], **options)
    assert got.trainer.model.use_kernels
    torch.testing.assert_close(got.gradients, run(folder, ["lora"], "cuda").gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("values_only", [False, True])
def test_a_value_head_trains_its_backbone_in_eval_mode(hub, folder, values_only):
    hub(is_online=True)
    backbone = get_peft_model(load_with_kernels(folder), LoraConfig(target_modules="all-linear"))
    model = AutoModelForCausalLMWithValueHead.from_pretrained(backbone).eval()
    model(IDS.cuda(), values_only=values_only)[2].sum().backward()
    assert not without_gradient(model)
