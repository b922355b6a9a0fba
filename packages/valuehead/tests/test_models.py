"""Forward, values, scores and state."""

import copy
import pickle
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from elbowroom.valuehead import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, ValueHead


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_and_values_alone(arch, same, dtype):
    model = arch.wrapper.from_pretrained(backbone := arch.backbone().to(dtype))
    inputs = arch.inputs | {"labels": arch.inputs["input_ids"]}
    plain, (logits, loss, values) = backbone(**inputs, output_hidden_states=True), model(**inputs, return_dict=True)
    hidden = (plain.decoder_hidden_states if arch.is_seq2seq else plain.hidden_states)[-1].float()
    same([logits, loss], [plain.logits.float(), plain.loss])
    assert_close(values, hidden @ model.v_head.summary.weight[0] + model.v_head.summary.bias)
    backbone.get_output_embeddings().register_forward_pre_hook(lambda *_: pytest.fail("logits were computed"))
    same(model.compute_values(**arch.inputs), values)


def test_scores_do_not_depend_on_padding(arch):
    model, ids = arch.model(), arch.inputs["input_ids"][:1]
    masks = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 1, 1, 1, 0]])
    padded = torch.zeros_like(masks).masked_scatter(masks.bool(), ids[0, :4].repeat(3))
    if arch.is_seq2seq:
        expected = model(ids, decoder_input_ids=ids[:, :4])[2][0, -1]
        got = model.compute_scores(ids.expand(len(masks), -1), decoder_input_ids=padded, decoder_attention_mask=masks)
    else:
        expected, got = model(ids[:, :4])[2][0, -1], model.compute_scores(padded, masks)
    assert_close(got, expected.expand(len(masks)))


def test_generate_and_checkpointing(arch, same):
    model, ids = arch.model(), arch.inputs["input_ids"]
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3, bos_token_id=1)
    assert model.generate(ids).shape == (2, 4 if arch.is_seq2seq else 9)

    def gradients():
        torch.manual_seed(1)
        model.train().zero_grad()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(1) or tensor, lambda tensor: tensor):
            model.compute_values(**arch.inputs).square().sum().backward()
        return [weight.grad for weight in model.parameters()], len(saved)

    expected, plain_count = gradients()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    got, count = gradients()
    assert_close(got, expected)
    assert count < plain_count
    assert model.is_gradient_checkpointing


@pytest.mark.parametrize("name", ["llama 3", "falcon_mamba"])
def test_a_cache_goes_out_and_in(architecture, name):
    model, ids = architecture(name).model(), torch.arange(2, 8)[None]
    *_, cache = model(ids[:, :5], return_past_key_values=True, use_cache=True)
    assert_close(model(ids[:, 5:], cache)[2], model(ids)[2][:, 5:])


def test_the_heads_options(llama):
    head = llama.model().v_head
    assert (head.dropout.p, head.summary.out_features, head.training, bool(head.summary.bias)) == (0.1, 1, False, True)
    config = llama.backbone(summary_dropout_prob=0.5).config
    assert [ValueHead(config).dropout.p, ValueHead(config, summary_dropout_prob=0.1).dropout.p] == [0.5, 0.1]
    head = llama.model(v_head_init_strategy="normal", v_head_initializer_range=50, summary_dropout_prob=0).v_head
    assert (head.summary.bias == 0, head.summary.weight.std() > 20, type(head.dropout)) == (True, True, nn.Identity)


def test_what_cannot_be_wrapped(architecture, llama):
    t5 = architecture("t5").backbone()
    for wrapper, given, options, message in [
        (AutoModelForSeq2SeqLMWithValueHead, transformers.T5Model(t5.config), {}, "language model head"),
        (llama.wrapper, llama.backbone().model, {}, "language model head"),
        (llama.wrapper, t5, {}, "needs AutoModelForSeq2SeqLMWithValueHead"),
        (llama.wrapper, nn.Linear(1, 1), {}, "not a Linear"),
        (llama.wrapper, llama.backbone(), {"v_head_init_strategy": "zeros"}, "v_head_init_strategy"),
        (llama.wrapper, llama.backbone(), {"reward_adapter": "a"}, "needs a peft model"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrapper.from_pretrained(given, **options)
    with pytest.raises(ValueError, match="real token in every row"):
        llama.model().compute_scores(torch.ones(1, 2, dtype=torch.long), torch.zeros(1, 2))


def test_state_moves_in_either_form_and_inside_another_module(llama, same):
    model, other = llama.model(), llama.wrapper.from_pretrained(type(llama.backbone())(llama.backbone().config))
    head = ["v_head.summary.weight", "v_head.summary.bias"]
    assert list(model.state_dict()) == [*model.pretrained_model.state_dict(), *head]
    assert all(name.startswith("pretrained_model.") for name in dict(model.named_parameters()).keys() - head)
    for load in (
        lambda clone: clone.load_state_dict(model.state_dict()),
        lambda clone: clone.load_state_dict(dict(model.named_parameters())),
        lambda clone: nn.ModuleDict({"a": clone}).load_state_dict(nn.ModuleDict({"a": model}).state_dict()),
    ):
        load(clone := copy.deepcopy(other))
        same(clone.state_dict(), model.state_dict())
    same(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match="stray"):
        model.load_state_dict(model.state_dict() | {"stray.weight": torch.ones(1)})


def test_as_llama_factory_and_verl_use_it(llama, same, tmp_path):
    model = llama.model()
    for name in ("tie_weights", "get_input_embeddings", "get_output_embeddings"):
        setattr(model, name, MethodType(lambda self, name=name: name, model))
        assert getattr(model, name)() == name
    model._keys_to_ignore_on_save = [name for name, _ in model.named_parameters() if "pretrained_model" in name]
    head = {"v_head.summary.weight": torch.zeros(1, 16), "v_head.summary.bias": torch.ones(1)}
    assert not model.load_state_dict(head, strict=False).unexpected_keys
    model.save_pretrained(tmp_path)
    same(llama.wrapper.from_pretrained(tmp_path)(**llama.inputs)[2], torch.ones(2, 6))


def test_peft_trains_only_the_adapter_and_the_head(llama, lora, same):
    model = llama.model(peft_config=lora())
    same(model(**llama.inputs)[2], model.compute_values(**llama.inputs))
    model.compute_values(**llama.inputs).sum().backward()
    trained = {name.split(".")[-3] for name, weight in model.named_parameters() if weight.grad is not None}
    assert trained == {"lora_A", "lora_B", "v_head"}
    assert list(model.state_dict()) == [
        name.removeprefix("pretrained_model.") for name, weight in model.named_parameters() if weight.requires_grad
    ]
    (other := llama.model(peft_config=lora(), v_head_init_strategy="normal")).load_state_dict(model.state_dict())
    same(other(**llama.inputs), model(**llama.inputs))
    with pytest.raises(ValueError, match="Prompt learning"):
        llama.model(peft_config=pytest.importorskip("peft").PromptTuningConfig(num_virtual_tokens=2))


def test_a_reward_adapter_scores_as_its_own_model_and_leaves_the_policy(llama, lora, same, tmp_path):
    llama.backbone().save_pretrained(base := tmp_path / "base")
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    judge = pytest.importorskip("peft").get_peft_model(judge, lora("SEQ_CLS")).eval()
    judge.save_pretrained(tmp_path / "reward")
    model = llama.wrapper.from_pretrained(base, peft_config=lora(), reward_adapter=tmp_path / "reward")
    before, flags = model(**llama.inputs)[2], [weight.requires_grad for weight in model.parameters()]
    assert not any(
        weight.requires_grad for name, weight in model.named_parameters() if "reward" in name or "score" in name
    )
    assert_close(model.train().compute_reward_score(**llama.inputs)[:, -1], judge(**llama.inputs).logits)
    assert all(module.training for module in model.modules())
    assert flags == [weight.requires_grad for weight in model.parameters()]
    same(model.eval()(**llama.inputs)[2], before)
    model.save_pretrained(tmp_path / "policy")
    same(llama.wrapper.from_pretrained(tmp_path / "policy")(**llama.inputs)[2], before)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_head_goes_to_the_backbones_device(llama, tmp_path):
    (model := llama.model()).save_pretrained(tmp_path)
    on_gpu, ids = llama.wrapper.from_pretrained(tmp_path, device_map="cuda"), llama.inputs["input_ids"]
    assert_close(on_gpu.compute_scores(ids.cuda(), ids.cuda() > 2).cpu(), model.compute_scores(ids, ids > 2))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("wrapper", "name", "expected"),
    [
        (AutoModelForCausalLMWithValueHead, "distilbert/distilgpt2", "one, two, three, four,"),
        (AutoModelForSeq2SeqLMWithValueHead, "google-t5/t5-small", "translate English to German: Thank you."),
    ],
)
def test_real_models(wrapper, name, expected, same, tmp_path, caplog):
    model, ids = wrapper.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)(expected).input_ids
    assert f"No value head was found in {name}" in caplog.text
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    loaded, ids = wrapper.from_pretrained(tmp_path), torch.tensor([ids])
    assert_close(loaded(ids, labels=ids), model(ids, labels=ids))
    same(
        *(
            generator.generate(ids, max_new_tokens=3)
            for generator in (loaded, wrapper.transformers_parent_class.from_pretrained(name))
        )
    )
