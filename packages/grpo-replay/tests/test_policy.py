"""The tuned path saves work and memory, changes no result, and leaves the model as it was."""

import pickle

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import HardwareSettings
from elbowroom.grpo_replay.model import hardware

WIDE = {"hidden_size": 256, "intermediate_size": 320, "vocab_size": 300, "initializer_range": 0.05}  # reaches oneDNN
ADAPTERS = {
    "all weights": None,
    "lora": LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"),
    "rslora": LoraConfig(r=4, use_rslora=True, target_modules=["q_proj", "down_proj"], bias="all"),
    "dora": LoraConfig(r=4, use_dora=True, target_modules=["q_proj", "up_proj"]),
    "lora on the head": LoraConfig(r=4, target_modules=["lm_head", "embed_tokens", "v_proj"]),
    "trained head": LoraConfig(r=4, target_modules=["v_proj"], modules_to_save=["lm_head"]),
    "ia3": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


def adapted(model, config):
    if config is None:
        return model
    model = get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


@pytest.fixture
def group(make_group):
    return make_group(range(4, 44), [range(5, 5 + length) for length in (9, 3, 9, 7, 1, 9, 8, 2)])


def gradient_error(policy, group, plain_logps, exact_model=None):
    """Relative to the gradient of the plain model, with one sequence at a time."""
    exact_model = exact_model or policy.model
    plain = sum(plain_logps(exact_model, group.prompt.token_ids, c.token_ids).sum() for c in group.completions)
    expected = torch.autograd.grad(plain, [w for w in exact_model.parameters() if w.requires_grad])
    with policy.scoring([group], training=True) as scores:
        scores.logps.sum().backward()
    got = [weight.grad for weight in policy.model.parameters() if weight.requires_grad]
    got, expected = (torch.cat([gradient.flatten() for gradient in both]) for both in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("checkpointing", [None, {}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_gradients_equal_plain_peft(make_model, make_policy, group, plain_logps, device, adapter, checkpointing):
    model = adapted(make_model(**WIDE, mlp_bias=True), ADAPTERS[adapter])
    policy = make_policy(model, device, activation_checkpointing_kwargs=checkpointing)
    if checkpointing is not None:
        policy.enable_checkpointing()
    assert gradient_error(policy, group, plain_logps) < 1e-5


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_mixed_precision_errs_no_more_than_plain_autocast(
    make_model, make_policy, group, plain_logps, device, monkeypatch, stored
):
    monkeypatch.setattr(hardware, "is_native", lambda *_: True)
    exact = adapted(make_model(), ADAPTERS["lora"]).to(device)
    models = [adapted(make_model().to(stored), ADAPTERS["lora"]) for _ in range(2)]
    for model in models:
        model.load_state_dict(exact.state_dict())
    shared, plain = (
        gradient_error(make_policy(model, device, bf16=True, share_prompts=share), group, plain_logps, exact)
        for model, share in zip(models, (True, False), strict=True)
    )
    assert 1e-4 < shared < 2 * plain < 0.5


def work_and_saved_bytes(policy, group):
    tokens, storages = [], {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    embedding = policy.model.get_input_embeddings()
    with (
        embedding.register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel())),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        policy.scoring([group], training=True),
    ):
        for weight in policy.model.parameters():
            storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tokens), sum(storages.values())


def test_a_shared_prompt_is_computed_and_saved_once(make_model, make_policy, group):
    tokens, saved = work_and_saved_bytes(make_policy(make_model()), group)
    naive_tokens, naive_saved = work_and_saved_bytes(make_policy(make_model(), share_prompts=False), group)
    assert (tokens, naive_tokens) == (40 + 48 - 8, 8 * 48)
    assert saved < naive_saved / 4


@pytest.mark.parametrize("disable_dropout", [False, True])
def test_checkpointing_saves_memory(make_model, make_policy, group, disable_dropout):
    policy = make_policy(make_model(num_hidden_layers=6), disable_dropout=disable_dropout)
    _, before = work_and_saved_bytes(policy, group)
    policy.enable_checkpointing()
    assert work_and_saved_bytes(policy, group)[1] < before / 4


@pytest.mark.parametrize("disable_dropout", [False, True])
@pytest.mark.parametrize(("attention", "lora"), [(0.5, 0.0), (0.0, 0.5)])
def test_dropout_acts_in_training_unless_disabled(make_model, make_policy, group, attention, lora, disable_dropout):
    config = LoraConfig(target_modules="all-linear", lora_dropout=lora)
    policy = make_policy(adapted(make_model(attention_dropout=attention), config), disable_dropout=disable_dropout)

    def logps(training):
        with policy.scoring([group], training=training) as scores:
            return scores.logps.detach()

    assert torch.equal(logps(False), logps(False))
    assert torch.allclose(logps(True), logps(False), atol=1e-5) == disable_dropout


def test_dropout_inside_checkpointed_layers_is_disabled_too(make_model, make_policy, group, plain_logps):
    policy = make_policy(make_model("opt", dropout=0.5, layerdrop=0.5), disable_dropout=True)
    policy.enable_checkpointing()
    assert gradient_error(policy, group, plain_logps) < 1e-5


def test_hooks_on_adapted_layers_still_run(make_model, make_policy, group, plain_logps):
    model = adapted(make_model(**WIDE), ADAPTERS["lora"])
    attention = model.base_model.model.model.layers[0].self_attn
    for layer in (attention.q_proj.base_layer, attention.v_proj.lora_A["default"], attention.o_proj):
        layer.register_forward_hook(lambda module, args, output: output * 2)
    assert gradient_error(make_policy(model), group, plain_logps) < 1e-5


def test_the_model_is_left_as_it_was_even_after_an_error(make_model, make_policy, group):
    model = adapted(make_model(**WIDE), ADAPTERS["lora"]).train()

    def snapshot():
        modules = [(sorted(vars(m)), m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, dict(vars(model.config))

    model(input_ids=torch.tensor([[4]]))
    before = snapshot()
    with pytest.raises(KeyError), make_policy(model).scoring([group], training=False):
        raise KeyError
    assert snapshot() == before
    assert pickle.loads(pickle.dumps(model)).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("options", "has_gpu", "has_bf16", "expected"),
    [
        ({}, True, True, ("cuda", torch.bfloat16)),
        ({}, True, False, ("cuda", None)),
        ({"bf16": False}, True, True, ("cuda", None)),
        ({"fp16": True}, True, False, ("cuda", torch.float16)),
        ({"use_cpu": True}, True, True, ("cpu", None)),
        ({"bf16": True}, False, True, ("cpu", torch.bfloat16)),
        ({"bf16": True}, False, False, ("cpu", None)),
    ],
)
def test_precision_follows_the_hardware(monkeypatch, options, has_gpu, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    chosen = hardware.choose_hardware(HardwareSettings.of(GRPOConfig(**options)))
    assert (chosen.device.type, chosen.mixed_dtype) == expected
