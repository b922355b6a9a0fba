import json
import shutil
import statistics

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.model import hardware

LORA = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
IDS = torch.tensor([[4, 5, 6, 7]])
HELD_OUT = [{"prompt": f"{n}?"} for n in range(5)]


def history(trainer, metric):
    return [entry[metric] for entry in trainer.state.log_history if metric in entry]


def noting(seen):
    def note(prompts):
        seen.extend(prompts[::4])
        return [0] * len(prompts)

    return note


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"peft_config": LORA, "learning_rate": 3e-2, "beta": 0.01},
        {"num_iterations": 2, "replay_buffer_size": 8, "activation_checkpointing": True},
        {"bf16": True},
        {"fp16": True},
        {"optim": "adafactor"},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_reward_rises(make_trainer, device, monkeypatch, options):
    monkeypatch.setattr(hardware, "is_native", lambda *_: True)
    trainer = make_trainer(use_cpu=device == "cpu", max_steps=30, per_device_train_batch_size=16, **options)
    trainer.train()
    rewards = history(trainer, "reward")
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:4]) + 0.3


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_qlora_trains_and_its_adapter_loads(make_trainer, make_model, tmp_path, device, optim):
    pytest.importorskip("bitsandbytes")
    make_model(hidden_size=64, intermediate_size=128, num_attention_heads=8).save_pretrained(tmp_path / "base")
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"max_steps": 25, "per_device_train_batch_size": 16, "learning_rate": 3e-2, "beta": 0.01, "optim": optim}
    trainer = make_trainer(
        tmp_path / "base", use_cpu=device == "cpu", peft_config=LORA, quantization_config=four_bit, **options
    )
    trainer.train()
    trainer.save_model()
    rewards = history(trainer, "reward")
    assert statistics.mean(rewards[-4:]) > statistics.mean(rewards[:4]) + 0.3
    assert trainer.model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "run")
    assert all(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("share_prompts", [True, False])
def test_every_tensor_is_put_on_a_device_by_name(make_trainer, share_prompts):
    """On a GPU, a tensor left on the default device would meet the model's. Here the default has no data."""
    options = {"beta": 0.1, "num_iterations": 2, "top_p": 0.9, "repetition_penalty": 1.2, "optim": "sgd"}
    options |= {"generation_kwargs": {"eos_token_id": [1, 4, 5, 6], "min_new_tokens": 1}}
    usual, strict = (make_trainer(share_prompts=share_prompts, **options) for _ in range(2))
    usual.train()
    with torch.device("meta"):
        strict.train()
    assert history(strict, "loss") == history(usual, "loss")


def test_a_seed_repeats_a_run_and_evaluation_does_not_disturb_it(make_trainer):
    runs = [{}, {"eval_dataset": HELD_OUT, "eval_strategy": "steps"}, {"seed": 1}]
    weights = []
    for options in runs:
        trainer = make_trainer(peft_config=LoraConfig(target_modules="all-linear", lora_dropout=0.1), **options)
        trainer.train()
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


def test_a_run_with_no_set_length_ends_after_its_epochs(make_trainer):
    seen = []
    trainer = make_trainer(reward=noting(seen), max_steps=-1, num_train_epochs=2)
    assert trainer.train().global_step == 12
    assert trainer.state.epoch == 2
    assert sorted(seen[:12]) == sorted(seen[12:]) == sorted(row["prompt"] for row in trainer.train_dataset)
    assert seen[:12] != seen[12:]


@pytest.mark.parametrize("rows", [1, 3])
def test_rows_that_do_not_fill_a_batch_are_still_used(make_trainer, rows):
    seen = []
    make_trainer(reward=noting(seen), rows=HELD_OUT[:rows], max_steps=3, shuffle_dataset=False).train()
    assert seen == [row["prompt"] for row in HELD_OUT[:rows]] * (6 // rows)


def test_a_stream_needs_max_steps_and_starts_again_when_it_ends(make_trainer):
    datasets = pytest.importorskip("datasets")
    stream, seen = datasets.Dataset.from_list(HELD_OUT).to_iterable_dataset(), []
    with pytest.raises(ValueError, match="`max_steps` must be set"):
        make_trainer(rows=stream, max_steps=-1).train()
    make_trainer(reward=noting(seen), rows=stream, max_steps=5).train()
    assert sorted(seen) == sorted(2 * [row["prompt"] for row in HELD_OUT])


def test_schedule_and_warm_up(make_trainer):
    trainer = make_trainer(max_steps=6, warmup_steps=2, learning_rate=0.04)
    for _ in range(2):
        trainer.train()
        assert history(trainer, "learning_rate") == pytest.approx([0, 0.02, 0.04, 0.03, 0.02, 0.01])


def test_clipping_with_the_users_optimizer(make_trainer, make_model):
    model = make_model()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizers = torch.optim.SGD(model.parameters(), lr=1.0), None
    trainer = make_trainer(model, optimizers=optimizers, max_grad_norm=0.01, max_steps=1)
    trainer.train()
    moved = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)
    assert history(trainer, "grad_norm")[0] > 0.1


def test_a_gradient_that_is_not_finite_changes_nothing(make_trainer, make_model, caplog):
    trainer = make_trainer()
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), make_model().state_dict(), atol=0, rtol=0)
    assert "not finite" in caplog.text


def test_evaluation_counts_each_row_once_and_is_repeatable(make_trainer):
    sets = {"all": HELD_OUT, "one": HELD_OUT[3:4]}
    trainer = make_trainer(reward=lambda prompts: [int(p[0]) for p in prompts], rows=HELD_OUT, eval_dataset=sets)
    metrics = trainer.evaluate()
    assert (metrics["eval_all_reward"], metrics["eval_one_reward"]) == (2, 3)
    assert trainer.evaluate("all")["eval_entropy"] == metrics["eval_all_entropy"]
    assert all(weight.grad is None for weight in trainer.model.parameters())


def test_callbacks_see_transformers_events_in_order_and_can_stop_the_run(make_trainer):
    events = []

    class Listener(TrainerCallback):
        def __getattribute__(self, name):
            if not name.startswith("on_"):
                return super().__getattribute__(name)

            def note(args, state, control, model, optimizer, **_):
                events.append(name.removeprefix("on_"))
                control.should_training_stop = name == "on_step_end" or control.should_training_stop

            return note

    options = {"eval_dataset": HELD_OUT, "eval_strategy": "steps", "save_strategy": "epoch", "max_steps": 50}
    assert make_trainer(callbacks=[Listener], **options).train().global_step == 1
    assert " ".join(events) == (
        "init_end train_begin epoch_begin step_begin pre_optimizer_step optimizer_step step_end "
        "log prediction_step prediction_step prediction_step log evaluate epoch_end save log train_end"
    )


def test_early_stopping_and_the_best_checkpoint(make_trainer, tmp_path):
    trainer = make_trainer(
        reward=lambda prompts, trainer_state: [-abs(trainer_state.global_step - 2)] * len(prompts),
        eval_dataset=HELD_OUT,
        eval_strategy="steps",
        metric_for_best_model="reward",
        callbacks=[transformers.EarlyStoppingCallback(3)],
        save_strategy="steps",
        save_steps=1,
        save_total_limit=2,
        max_steps=50,
    )
    assert trainer.train().global_step == 5
    assert trainer.state.best_model_checkpoint == str(tmp_path / "run/checkpoint-2")
    assert sorted(path.name for path in tmp_path.glob("run/checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]


@pytest.mark.parametrize("peft_config", [None, LORA], ids=["all weights", "lora"])
def test_a_saved_model_loads_in_plain_transformers_and_trains_on(model_folder, digit_reward, tmp_path, peft_config):
    options = {"use_cpu": True, "max_steps": 2, "learning_rate": 0.01, "max_completion_length": 4}
    config = GRPOConfig(tmp_path / "run", **options)
    trainer = GRPOTrainer(str(model_folder), digit_reward, config, HELD_OUT, peft_config=peft_config)
    trainer.train()
    trainer.save_model()
    trained = trainer.model.eval()(input_ids=IDS).logits
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(model_folder)(IDS).logits, trained, atol=1e-3)
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-2"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits, trained)

    again = GRPOTrainer(tmp_path / "run", digit_reward, GRPOConfig(tmp_path / "next", **options), HELD_OUT)
    torch.testing.assert_close(again.model.eval()(input_ids=IDS).logits, trained)
    assert again.train().global_step == 2
    assert not torch.allclose(again.model.eval()(input_ids=IDS).logits, trained, atol=1e-3)


def test_an_earlier_adapter_cannot_load_on_top_of_a_saved_model(make_trainer, model_folder, tmp_path):
    for options in ({"peft_config": LORA}, {}):
        trainer = make_trainer(model_folder, **options)
        trainer.train()
        trainer.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(loaded(IDS).logits, trainer.model(IDS).logits)
    assert (tmp_path / "run/earlier-adapter/adapter_model.safetensors").exists()


def test_a_failed_save_leaves_the_last_one_whole(make_trainer, tmp_path, monkeypatch):
    trainer = make_trainer()
    trainer.save_model()
    before = {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    trainer.train()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(trainer.processing_class, "save_pretrained", full_disk)
    with pytest.raises(OSError, match="No space"):
        trainer.save_model()
    reports = "metrics.jsonl", "samples.jsonl", "report.html"
    assert {p.name: p.read_bytes() for p in (tmp_path / "run").iterdir() if p.name not in reports} == before


def test_a_bf16_checkpoint_loads_in_float32_unless_asked(make_trainer, make_model, tmp_path, monkeypatch):
    folder = tmp_path / "half"
    make_model().bfloat16().save_pretrained(folder)
    assert make_trainer(folder).model.dtype == torch.float32
    for has_bf16, expected in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda has_bf16=has_bf16: {"avx512_bf16": has_bf16})
        trainer = make_trainer(folder, model_init_kwargs={"dtype": "bfloat16"}, peft_config=LORA)
        assert trainer.model.dtype == expected
        trainer.train()
        assert history(trainer, "grad_norm")[0] > 0


def test_the_hub_token_is_not_saved(make_trainer, model_folder, tmp_path):
    make_trainer(model_folder, model_init_kwargs={"token": "secret", "dtype": torch.float32}).save_model()
    saved = json.loads((tmp_path / "run/grpo_config.json").read_text())
    assert saved["model_init_kwargs"] == {"dtype": "torch.float32"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": []}, "has no rows"),
        ({"rows": [{"prompt": "a"}, {"question": "b"}]}, "Row 1 of `train_dataset`: there is no `prompt`"),
        ({"rows": [{"prompt": [{"content": "a"}]}]}, "message 1 needs a `role`"),
        ({"rows": iter(HELD_OUT)}, "read only once"),
        ({"eval_strategy": "epoch"}, "no `eval_dataset`"),
        ({"reward": []}, "at least one reward"),
        ({"reward": lambda completions, solution: []}, "needs `solution`"),
        ({"reward_weights": [1, 2]}, "2 `reward_weights` were given for 1"),
    ],
)
def test_faults_are_found_before_the_model_loads(make_trainer, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tmp_path / "no such model", **options)


def test_an_image_for_a_text_model_is_refused_before_any_weight_is_read(make_trainer, model_folder, tmp_path):
    shutil.copytree(model_folder, hollow := tmp_path / "hollow")
    (hollow / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match="llama model reads only text"):
        make_trainer(hollow, rows=[{"prompt": [{"role": "user", "content": "a"}], "image": b"png"}])


def test_a_data_set_with_splits_is_refused(make_trainer, tmp_path):
    datasets = pytest.importorskip("datasets")
    with pytest.raises(ValueError, match="Choose one of its splits"):
        make_trainer(tmp_path / "no such model", rows=datasets.DatasetDict(train=datasets.Dataset.from_list(HELD_OUT)))


def test_what_cannot_train_is_refused(make_trainer, make_model, monkeypatch):
    refusals = {
        "has an adapter already": {"model": get_peft_model(make_model(), LORA), "peft_config": LORA},
        "no trainable weights": {"model": make_model().requires_grad_(False)},
        "language-model head": {"model": make_model(auto=transformers.AutoModel)},
        "Prompt-learning": {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)},
        "not a mixture of experts": {"router_aux_loss_coef": 0.1},
        "leaves no room": {"rows": [{"prompt": "a"}] * 50 + [{"prompt": "a" * 256}], "max_steps": 1},
        "`lr_scheduler_kwargs` do not fit": {"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"cycles": 1}},
    }
    for message, options in refusals.items():
        with pytest.raises(ValueError, match=message):
            make_trainer(**options).train()
    with pytest.raises(ValueError, match="`resume_from_checkpoint`"):
        make_trainer().train(resume_from_checkpoint=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="torchrun"):
        make_trainer()


def test_an_adapter_is_not_saved_on_top_of_an_earlier_model(make_trainer, model_folder, tmp_path):
    for peft_config in (None, LORA):
        trainer = make_trainer(model_folder, peft_config=peft_config)
        trainer.train()
        trainer.save_model()
    ids = torch.tensor([[4, 5, 6]])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits)
    assert (tmp_path / "run/earlier-model/model.safetensors").exists()


def test_what_scripts_call_after_training(make_trainer, tmp_path, capsys):
    trainer = make_trainer(logging_steps=10)
    metrics = trainer.train().metrics
    assert "+1='" in capsys.readouterr().out  # a sample, though no step was logged
    trainer.accelerator.print("done")
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)
    trainer.save_metrics("eval", {"eval_reward": 1})
    trainer.create_model_card(dataset_name="someone/sums")
    trainer.end()
    assert capsys.readouterr().out.startswith("done\ntrain metrics:\n  train_loss")
    assert json.loads((tmp_path / "run/all_results.json").read_text()) == metrics | {"eval_reward": 1}
    assert "datasets: someone/sums" in (tmp_path / "run/README.md").read_text()
