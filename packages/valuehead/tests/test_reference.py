"""`create_reference_model`."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from elbowroom.valuehead import create_reference_model


def train(model, inputs):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    logits, _, values = model(**inputs)
    (logits.square().mean() + values.sum()).backward()
    optimizer.step()


def shared(model, reference):
    pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
    return {name for (name, weight), clone in pairs if weight.data_ptr() == clone.data_ptr()}


@pytest.mark.parametrize("count", [None, 2])
def test_training_never_changes_it(arch, same, count):
    model = arch.model()
    train(model, arch.inputs)  # which leaves gradients behind
    expected = model(**arch.inputs)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        reference = create_reference_model(model.train(), count)
    backbone = model.pretrained_model
    is_tied = backbone.get_input_embeddings().weight is backbone.get_output_embeddings().weight
    assert any("output head is frozen" in str(warning.message) for warning in said) == bool(count and is_tied)
    assert list(dict(reference.named_parameters())) == list(dict(model.named_parameters()))
    assert not any(weight.requires_grad or weight.grad is not None for weight in reference.parameters())
    assert not any(module.training for module in reference.modules())
    assert shared(model, reference) == {name for name, weight in model.named_parameters() if not weight.requires_grad}
    at_first = reference(**arch.inputs)
    train(model.eval(), arch.inputs)
    same(reference(**arch.inputs), at_first)
    torch.testing.assert_close(at_first, expected)  # a product with a frozen weight may round another way
    assert not torch.equal(model(**arch.inputs)[0], expected[0])


@pytest.mark.filterwarnings("ignore:.*is tied")
def test_exactly_what_runs_before_the_layer_is_shared(arch):
    """The reference for that is autograd: which parameters the third layer's input depends on."""
    model, inputs = arch.model(), []
    decoder = model.pretrained_model.get_decoder()
    stack = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
    with stack[2].register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        values = model(**arch.inputs)[2]
    named = dict(model.named_parameters())
    before, anywhere = (
        {name for name, grad in zip(named, grads, strict=True) if grad is not None}
        for output in (inputs[0], values)
        for grads in [torch.autograd.grad(output.sum(), list(named.values()), allow_unused=True, retain_graph=True)]
    )
    found = shared(model, create_reference_model(model, 2))
    assert found & anywhere == before
    assert not any("lm_head" in name or "embed_out" in name for name in found)


@pytest.mark.parametrize(
    "pattern", ["model.layers.{layer}", "layers.{layer}.", "pretrained_model.model.layers.{layer}"]
)
def test_a_pattern_counts_whole_numbers(llama, pattern):
    model = llama.wrapper.from_pretrained(llama.backbone(num_hidden_layers=11))
    create_reference_model(model, 1, pattern)
    assert [layer.mlp.up_proj.weight.requires_grad for layer in model.pretrained_model.model.layers] == [0] + [1] * 10


@pytest.mark.parametrize(
    ("count", "pattern", "message"),
    [
        (1, "model.lyers.{layer}", r"matches no layers.*model\.layers\.\{layer\}"),
        (1, "model.layers", "matches no layers"),
        (4, None, "from 0 to the 3 layers"),
        (-1, None, "from 0"),
        (None, "model.layers.{layer}", "needs `num_shared_layers`"),
    ],
)
def test_a_mistake_leaves_the_policy_untouched(llama, count, pattern, message):
    with pytest.raises(ValueError, match=message):
        create_reference_model(model := llama.model(), count, pattern)
    assert all(weight.requires_grad for weight in model.parameters())


def test_under_peft_the_base_is_shared(llama, lora, same):
    model = llama.model(peft_config=lora())
    model.pretrained_model.add_adapter("later", lora())
    model.enable_input_require_grads()
    expected, reference = model(**llama.inputs), create_reference_model(model)
    assert shared(model, reference) == {
        name for name, _ in model.named_parameters() if "lora" not in name and "v_head" not in name
    }
    train(model, llama.inputs)
    same(got := reference(**llama.inputs), expected)
    assert not got[0].requires_grad


def test_only_unshared_bytes_are_ever_allocated(llama):
    class Counting(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.total += 0 if func.is_view or func._schema.is_mutable else result.nbytes
            return result

    model = llama.backbone()
    with Counting() as counted:
        create_reference_model(model, 2)
    unshared = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert unshared <= counted.total < unshared + 256  # with the rotary buffers
