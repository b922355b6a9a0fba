"""For every kind of adapter: the KL reference is the start of the run, and a save is what was trained."""

import peft
import pytest
import transformers
from torch.testing import assert_close

TARGETS = {"target_modules": ["q_proj", "down_proj"]}


def lora(**options):
    return peft.LoraConfig(**{"r": 2} | TARGETS | options)


ADAPTERS = {
    "lora": lora,
    "random": lambda: lora(init_lora_weights=False),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "fast pissa": lambda: lora(init_lora_weights="pissa_niter_1", use_rslora=True, rank_pattern={"q_proj": 3}),
    "olora": lambda: lora(init_lora_weights="olora"),
    "dora": lambda: lora(use_dora=True),
    "all biases": lambda: lora(bias="all"),
    "saved head": lambda: lora(modules_to_save=["lm_head"]),
    "tokens": lambda: lora(trainable_token_indices=[5, 30, 31]),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
    "vera": lambda: peft.VeraConfig(r=2, **TARGETS),
    "loha": lambda: peft.LoHaConfig(r=2, **TARGETS),
}


@pytest.fixture
def published(make_model, tmp_path):
    make_model(attention_bias=True).save_pretrained(tmp_path / "base")
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


@pytest.fixture
def check_run(make_trainer, make_group, plain_logps, published, logits_of, column, weights_of, same, tmp_path):
    def check(start):
        """`start` gives the trainer's model and adapter."""
        options = {"beta": 0.1, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        trainer, prompt, completion = make_trainer(**start(), **options), [5, 6, 7], [30, 31, 8, 9]
        first = plain_logps(trainer.model.eval(), prompt, completion).tolist()
        trainer.train()
        assert column(trainer, "kl")[0] < 1e-9 < column(trainer, "kl")[2]
        (scored,) = trainer._learner.reference.with_logps([make_group(prompt, [completion])])
        assert scored.completions[0].ref_logps == pytest.approx(first, abs=1e-5)

        trainer.save_model(tmp_path / "final")
        trained = logits_of(trainer.model)
        assert_close(
            logits_of(peft.PeftModel.from_pretrained(published(), tmp_path / "final")), trained, atol=1e-4, rtol=0
        )
        assert_close(logits_of(make_trainer(tmp_path / "final").model), trained, atol=1e-4, rtol=0)

        (resumed := make_trainer(**start(), **options, output_dir=tmp_path / "more")).train(
            tmp_path / "run/checkpoint-2"
        )
        same(weights_of(resumed), weights_of(trainer))

    return check


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_new_adapter(check_run, tmp_path, name):
    check_run(lambda: {"model": tmp_path / "base", "peft_config": ADAPTERS[name]()})


@pytest.mark.parametrize("name", ["lora", "pissa", "dora", "all biases", "saved head", "vera"])
def test_a_trained_adapter(check_run, published, as_if_trained, tmp_path, name):
    as_if_trained(peft.get_peft_model(published(), ADAPTERS[name]())).save_pretrained(tmp_path / "sft")
    check_run(lambda: {"model": tmp_path / "sft"})


@pytest.mark.parametrize("name", ["lora", "pissa", "fast pissa"])
@pytest.mark.parametrize("adapter_name", ["default", "sft"])
@pytest.mark.parametrize("is_native", [False, True])
def test_an_adapter_that_the_caller_put_on(check_run, published, as_if_trained, name, adapter_name, is_native):
    def start():
        transformers.set_seed(0)
        if is_native:
            (model := published()).add_adapter(ADAPTERS[name](), adapter_name)
        else:
            model = peft.get_peft_model(published(), ADAPTERS[name](), adapter_name)
        return {"model": as_if_trained(model)}

    check_run(start)


def test_an_adapters_reference_follows_it_when_asked(make_trainer, column):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    (trainer := make_trainer(peft_config=lora(), beta=0.1, max_steps=3, **options)).train()
    assert [kl > 1e-9 for kl in column(trainer, "kl")] == [False, True, False]


def test_an_adapter_goes_only_where_peft_will_load_it(make_trainer, make_model, as_if_trained, logits_of, tmp_path):
    """peft turns Laguna's `shared_experts.` into another name as it loads an adapter."""
    if "laguna" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no Laguna")
    shape = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
    trainer = make_trainer(make_model("laguna", **shape), peft_config=lora(target_modules="all-linear"))
    as_if_trained(trainer.model)
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(make_model("laguna", **shape), tmp_path / "run")
    assert_close(logits_of(loaded), logits_of(trainer.model))
    with pytest.raises(ValueError, match=r"peft would drop the adapter of .*shared_experts\.up_proj"):
        make_trainer(make_model("laguna", **shape), peft_config=lora(target_modules=["up_proj"]))


def test_an_adapter_that_cannot_be_made_or_saved_is_refused(make_trainer, make_model):
    with pytest.raises(ValueError, match="on lm_head would change the embeddings"):
        make_trainer(
            make_model(tie_word_embeddings=True),
            peft_config=lora(target_modules=["lm_head"], init_lora_weights="pissa"),
        )
    with pytest.raises(ValueError, match="peft cannot put this adapter on LlamaForCausalLM"):
        make_trainer(peft_config=lora(target_modules=["nothing"]))
