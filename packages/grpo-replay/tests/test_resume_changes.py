"""What may differ when a run is resumed, and what is refused."""

import random
from pathlib import Path

import peft
import pytest
import torch

from elbowroom.grpo_replay.checkpoint.identity import checksum

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("is_adapted", [False, True])
def test_other_base_weights_are_refused(make_trainer, make_model, lora, tmp_path, device, is_adapted):
    options = SAVING | {"peft_config": lora if is_adapted else None, "max_steps": 1}
    make_trainer(**options).train()
    (other := make_model()).model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.1
    with pytest.raises(ValueError, match="began with other base weights"):
        make_trainer(other, **options, use_cpu=device == "cpu").train(True)
    assert make_trainer(**options, use_cpu=device == "cpu").train(True).global_step == 1


def test_a_checkpoint_does_as_its_own_model_unless_it_would_move_the_reference(make_trainer, make_model, tmp_path):
    make_trainer(**SAVING, beta=0.1).train()
    folder, elsewhere = tmp_path / "run/checkpoint-2", SAVING | {"output_dir": tmp_path / "other"}
    with pytest.raises(ValueError, match="began with other base weights"):
        make_trainer(folder, **elsewhere, beta=0.1).train(folder)
    make_trainer(folder, **elsewhere).train(folder)
    assert make_trainer(**elsewhere).train(tmp_path / "other/checkpoint-3").global_step == 4


@pytest.mark.parametrize(
    "change", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}, {"r": 2}]
)
@pytest.mark.parametrize("is_stored_sample", [False, True])
def test_an_adapter_of_another_scale_is_refused(make_trainer, tmp_path, change, is_stored_sample):
    options, folder = {"r": 4, "target_modules": ["q_proj"]}, Path(__file__).parent / "samples/checkpoint-2"
    if not is_stored_sample:
        make_trainer(**SAVING, peft_config=peft.LoraConfig(**options)).train()
        folder = tmp_path / "run/checkpoint-2"
    with pytest.raises(ValueError, match=f"The adapter's `{next(iter(change))}` was"):
        make_trainer(peft_config=peft.LoraConfig(**options | change)).train(folder)


@pytest.mark.parametrize("seed", range(10))
def test_the_checksum_knows_values_and_not_their_layout(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.choice([(), (7,), (0, 3), (900, 700), (3, 5, 4)])
    values = torch.randn(shape, generator=generator)
    pieces = values.flatten().split(rng.randint(1, 9) * 1000)
    assert checksum([values]) == checksum(pieces) == checksum([values.bfloat16().transpose(0, -1)])
    assert (checksum([values * 1.01]) != checksum([values])) == bool(values.numel())


@pytest.mark.parametrize(
    ("change", "rates"),
    [
        ({"learning_rate": 0.04}, [0.02, 0.01]),
        ({"lr_scheduler_type": "constant"}, [0.01, 0.01]),
        ({"warmup_steps": 4}, [0.005, 0.0075]),
    ],
)
def test_a_new_learning_rate_or_schedule_is_taken_and_said(make_trainer, column, tmp_path, caplog, change, rates):
    make_trainer(**SAVING).train()
    (resumed := make_trainer(**SAVING | change)).train(tmp_path / "run/checkpoint-2")
    assert column(resumed, "learning_rate") == pytest.approx([0.01, 0.0075, *rates])
    assert f"`{next(iter(change))}` was" in caplog.text


@pytest.mark.parametrize(("rate", "gamma"), [(0.01, 0.5), (0.04, 0.5), (0.01, 0.1)])
def test_the_callers_own_schedule_is_followed(make_trainer, make_model, column, tmp_path, caplog, rate, gamma):
    def trainer_with(rate, gamma):
        optimizer = torch.optim.AdamW((model := make_model()).parameters(), rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
        return make_trainer(model, **SAVING, optimizers=(optimizer, schedule))

    trainer_with(0.01, 0.5).train()
    (resumed := trainer_with(rate, gamma)).train(tmp_path / "run/checkpoint-2")
    assert column(resumed, "learning_rate")[2:] == pytest.approx([rate * gamma**2, rate * gamma**3])
    assert ("that are given now" in caplog.text) == ((rate, gamma) != (0.01, 0.5))


@pytest.mark.parametrize("splits", [((8, 1), (4, 2)), ((2, 4), (8, 1))])
@pytest.mark.parametrize("more", [{}, {"generation_batch_size": 16, "num_iterations": 2}])
def test_the_same_whole_batch_may_be_split_another_way(make_trainer, weights_of, tmp_path, caplog, splits, more):
    names = "per_device_train_batch_size", "gradient_accumulation_steps"
    first, second = (
        SAVING | more | {"optim": "sgd", "max_steps": 8} | dict(zip(names, s, strict=True)) for s in splits
    )
    (whole := make_trainer(**first)).train()
    (resumed := make_trainer(**second)).train(tmp_path / "run/checkpoint-3")
    torch.testing.assert_close(weights_of(resumed), weights_of(whole))
    assert f"has {splits[1][1]} of {splits[1][0]} from here on" in caplog.text
    with pytest.raises(ValueError, match=r"a step's completions .* was 8 in the run .* and is 16 now"):
        make_trainer(**first | {names[1]: 2 * splits[0][1]}).train(True)


def test_the_same_weights_under_another_config_are_refused(make_trainer, make_model):
    make_trainer(**SAVING | {"max_steps": 1}).train()
    with pytest.raises(ValueError, match="`hidden_act` was silu"):
        make_trainer(make_model(hidden_act="gelu"), **SAVING).train(True)


def test_a_refused_resume_leaves_the_trainer_as_it_was(make_trainer):
    make_trainer(**SAVING | {"max_steps": 1}).train()
    trainer = make_trainer(rows=[{"prompt": "a"}] * 3, **SAVING)
    with pytest.raises(ValueError, match="had 12 rows"):
        trainer.train(True)
    assert (trainer.state.global_step, trainer.state.log_history) == (0, [])
