"""What scripts for TRL, Unsloth and open-r1 set and call."""

import dataclasses
import logging
import pickle
from collections import Counter

import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer, InputError

HELD_OUT = [{"prompt": "held"}]


def scripted_reward(digit_reward, by_step):
    """Training gets the usual reward, and evaluation a given one at each step."""

    def reward(prompts, completion_ids, trainer_state):
        is_held_out = prompts[0] == "held"
        return [by_step[trainer_state.global_step]] * len(prompts) if is_held_out else digit_reward(completion_ids)

    return reward


def test_one_error_names_every_fault():
    with pytest.raises(InputError) as caught:
        GRPOConfig(
            deepspeed="z.json",
            neftune_noise_alpha=5,
            lerning_rate=1,
            temperature=-1,
            use_vllm=True,
            vllm_mode="nearby",
        )
    lines = str(caught.value).splitlines()
    assert lines[0] == "There are 5 faults in the options:"
    assert [line.split("`")[1] for line in lines[1:]] == [
        *("lerning_rate", "deepspeed", "neftune_noise_alpha", "temperature", "vllm_mode")
    ]


def test_needless_options_are_named_once_and_change_nothing(make_trainer, weights_of, same, caplog):
    needless = {"use_liger_kernel": True, "dataloader_num_workers": 4, "vllm_gpu_memory_utilization": 0.6}
    trainers = make_trainer(**needless, torch_compile=False), make_trainer()
    for trainer in trainers:
        trainer.train()
    same(*map(weights_of, trainers))
    (notice,) = (message for message in caplog.messages if "are needless" in message)
    assert set(notice.split("`")[1::2]) == set(needless)


def test_unsloths_recipe(make_trainer, lora, tokenizer, column, caplog):
    pytest.importorskip("bitsandbytes")
    options = {"adam_beta2": 0.99, "weight_decay": 0.1, "lr_scheduler_type": "cosine", "optim": "adamw_8bit"}
    options |= {"warmup_ratio": 0.5, "max_prompt_length": 5, "per_device_train_batch_size": 1, "num_generations": 6}
    rows = [{"prompt": "abcdefgh" * 50}]
    trainer = make_trainer(rows=rows, peft_config=lora, max_steps=4, max_grad_norm=0.1, **options)
    trainer.train()
    assert trainer.args.per_device_train_batch_size == 6
    assert column(trainer, "learning_rate") == pytest.approx([0, 0.005, 0.01, 0.005])
    assert trainer._collector.codec.encode(rows[0]).token_ids == tuple(tokenizer.encode("defgh"))
    for name in ("warmup_ratio", "max_prompt_length", "per_device_train_batch_size"):
        assert sum(f"`{name}`" in message for message in caplog.messages) == 1


def test_a_batch_size_is_adjusted_only_while_that_is_needed(make_model, tokenizer, digit_reward):
    assert GRPOConfig(per_device_train_batch_size=64, num_generations=6).per_device_train_batch_size == 60
    config = pickle.loads(pickle.dumps(GRPOConfig(per_device_train_batch_size=2, use_cpu=True)))
    assert config.per_device_train_batch_size == 8
    config.gradient_accumulation_steps = 4
    GRPOTrainer(make_model(), digit_reward, config, processing_class=tokenizer)
    assert (config.per_device_train_batch_size, config.generation_batch_size) == (2, 8)


def test_a_callback_can_set_the_trainers_reward_weights(make_trainer, column, caplog):
    class Schedule(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.reward_weights[0] *= 2

    trainer = make_trainer(reward=lambda prompts: [1.0] * len(prompts), callbacks=[Schedule], max_steps=3)
    trainer.reward_weights = torch.tensor([5.0])
    trainer.reward_funcs.append(len)
    trainer.train()
    assert column(trainer, "reward") == [5, 10, 20]
    assert caplog.text.count("goes on with the `reward_funcs`") == 1


def test_a_prompt_that_is_cut_is_planned_at_its_cut_length(make_trainer):
    rows = [{"prompt": "a" * 100_000}, {"prompt": "b" * 300}]
    trainer = make_trainer(rows=rows, max_prompt_length=9)
    trainer.train()
    assert trainer.state.log_history[0]["num_tokens"] == 8 * (
        9 + trainer.state.log_history[0]["completions/mean_length"]
    )


def test_trls_parser_drops_no_option_of_a_recipe(tmp_path):
    trl = pytest.importorskip("trl")

    @dataclasses.dataclass
    class OpenR1Config(GRPOConfig):
        chat_template: str | None = None

    def parse(text):
        (path := tmp_path / "recipe.yaml").write_text(text)
        parser = trl.TrlParser((trl.ScriptArguments, OpenR1Config, trl.ModelConfig, trl.DatasetMixtureConfig))
        return parser.parse_args_and_config(["--config", str(path), "--torch_compile"], fail_with_unknown_args=False)[1]

    config = parse(
        "warmup_ratio: 0.1\npush_to_hub: true\noverwrite_output_dir: true\nreport_to: [wandb]\nlog_level: info"
    )
    assert (config.warmup_ratio, config.push_to_hub, config.get_process_log_level()) == (0.1, True, logging.INFO)
    with pytest.raises(InputError, match="`neftune_noise_alpha` is not supported"):
        parse("neftune_noise_alpha: 5")


def test_the_last_log_has_the_steps_that_were_not_logged(make_trainer, column):
    short, each = make_trainer(max_steps=3, logging_steps=10), make_trainer(max_steps=3)
    short.train(), each.train()
    assert short.state.log_history[-1]["reward"] == pytest.approx(sum(column(each, "reward")) / 3)
    assert "train_loss" in short.state.log_history[-1]


def test_overrides_that_are_never_called_are_refused(make_trainer):
    class Mixin:
        def create_optimizer(self): ...

    class Mine(Mixin, GRPOTrainer):
        def compute_loss(self): ...
        def helper(self): ...

    with pytest.raises(InputError, match=r"(?s)`compute_loss`: .*`loss_type`.*`create_optimizer`: Pass `optimizers"):
        Mine("absent")
    with pytest.raises(InputError, match="`training_step`"):
        make_trainer().training_step = lambda: None


def test_a_subclass_can_extend_log(make_model, tokenizer, digit_reward, tmp_path):
    class Mine(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"mine": self.beta}, start_time)

    config = GRPOConfig(tmp_path, use_cpu=True, max_steps=1, max_completion_length=2, beta=0.5, save_strategy="no")
    (trainer := Mine(make_model(), digit_reward, config, [{"prompt": "a"}], processing_class=tokenizer)).train()
    assert trainer.state.log_history[-1]["mine"] == 0.5


@pytest.mark.parametrize("changes", [{"learning_rate": 0.003}, {"weight_decay": 0.9, "adam_beta1": 0.1}])
def test_optimiser_options_that_are_set_before_train_take_effect(make_trainer, weights_of, same, changes):
    late, early = make_trainer(), make_trainer(**changes)
    vars(late.args).update(changes)
    late.train(), early.train()
    same(weights_of(late), weights_of(early))


def test_a_change_that_comes_too_late_is_reported_once(make_trainer, caplog):
    (trainer := make_trainer()).temperature = 0.3
    trainer.train()
    assert sum("`temperature` is read when the trainer is made" in message for message in caplog.messages) == 1


def test_the_attributes_and_events_that_callbacks_use(make_trainer, digit_reward, lora):
    events = Counter()

    class Counting(TrainerCallback):
        def on_substep_end(self, *_, **__):
            events["substep"] += 1

        def on_prediction_step(self, *_, **__):
            events["prediction"] += 1

    trainer = make_trainer(callbacks=[Counting], gradient_accumulation_steps=3, eval_dataset=HELD_OUT * 4, beta=0.1)
    trainer.train(), trainer.evaluate()
    assert events == {"substep": 4, "prediction": 2}
    assert isinstance(trainer.pop_callback(Counting), Counting)
    assert trainer.pop_callback(Counting) is None
    assert (trainer.model_wrapped, trainer.reward_funcs) == (trainer.model, [digit_reward])
    assert not torch.equal(trainer.ref_model.lm_head.weight, trainer.model.lm_head.weight)
    assert make_trainer(peft_config=lora, beta=0.1).ref_model is None


def test_trls_callback_for_completions(make_trainer):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    trainer = make_trainer(eval_dataset=datasets.Dataset.from_list(HELD_OUT), activation_checkpointing=True)
    trainer.add_callback(
        callback := trl.LogCompletionsCallback(trainer, transformers.GenerationConfig(max_new_tokens=3), freq=1)
    )
    trainer.train()
    assert [row[:2] for row in callback.table] == [("1", "held"), ("2", "held")]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_plateau_schedule_follows_the_metric(make_trainer, make_model, digit_reward, column, tmp_path, is_given):
    def make():
        plateau, model = {"patience": 0, "factor": 0.5}, make_model()
        options = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": plateau}
        if is_given:
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            options = {
                "optimizers": (optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", **plateau))
            }
        options |= {"eval_dataset": HELD_OUT, "eval_strategy": "steps", "metric_for_best_model": "reward"}
        reward = scripted_reward(digit_reward, [0, 1, 2, 0, 0, 3])
        return make_trainer(model, reward, max_steps=5, save_strategy="steps", save_steps=3, **options)

    for checkpoint in (None, tmp_path / "run/checkpoint-3"):
        (trainer := make()).train(checkpoint)
        assert column(trainer, "learning_rate") == [0.01, 0.01, 0.01, 0.005, 0.0025]


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"save_strategy": "best"}, [1, 2, 4]),
        ({"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1, "save_only_model": True}, [2, 4]),
        ({"save_strategy": "no", "peft_config": True, "async_grpo": True}, [1, 2, 4]),
    ],
)
def test_a_run_ends_with_its_best_weights(make_trainer, digit_reward, lora, weights_of, same, tmp_path, options, saved):
    seen = {}

    class Noting(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            seen[state.global_step] = weights_of(trainer)

    options |= {"peft_config": lora if "peft_config" in options else None, "eval_strategy": "steps", "max_steps": 9}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_on_start": True}
    reward, callbacks = scripted_reward(digit_reward, [9, 1, 5, 2, 3]), [Noting, EarlyStoppingCallback(2)]
    (trainer := make_trainer(reward=reward, eval_dataset=HELD_OUT, callbacks=callbacks, **options)).train()
    same(weights_of(trainer), seen[2])
    assert trainer.state.best_model_checkpoint == str(tmp_path / "run/checkpoint-2")
    assert sorted(int(path.name[11:]) for path in (tmp_path / "run").glob("checkpoint-*")) == saved


def test_the_best_checkpoint_needs_evaluation(make_trainer):
    with pytest.raises(InputError, match="Set `eval_strategy`"):
        make_trainer(load_best_model_at_end=True)


def test_save_only_model_leaves_the_optimiser_out_but_not_after_an_error(make_trainer, digit_reward, tmp_path):
    def breaks(completion_ids, trainer_state):
        return digit_reward(completion_ids) if trainer_state.global_step < 2 else 1 / 0

    options = {"save_only_model": True, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    with pytest.raises(ValueError, match="division by zero"):
        make_trainer(reward=breaks, **options).train()
    first, second = (torch.load(tmp_path / f"run/checkpoint-{step}/training_state.pt") for step in (1, 2))
    assert (bool(first["stepper"]), bool(second["stepper"])) == (False, True)
    with pytest.raises(InputError, match="was written with `save_only_model`"):
        make_trainer(**options).train(tmp_path / "run/checkpoint-1")
    assert make_trainer(**options).train(True).global_step == 3


@pytest.mark.parametrize(
    "options",
    [
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2, "top_entropy_quantile": 0.5},
        {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
        {"optim": "rmsprop", "optim_args": "momentum=0.5"},
        {"optim": "lion_32bit"},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_resuming_keeps_their_state(make_trainer, weights_of, same, tmp_path, options):
    pytest.importorskip("schedulefree"), pytest.importorskip("bitsandbytes")
    whole, resumed = (make_trainer(max_steps=4, save_strategy="steps", save_steps=2, **options) for _ in range(2))
    start = weights_of(whole)
    whole.train(), resumed.train(tmp_path / "run/checkpoint-2")
    same(weights_of(resumed), weights_of(whole))
    assert not torch.equal(start["lm_head.weight"], whole.model.lm_head.weight)


def test_an_optimiser_that_is_not_installed_is_named(make_trainer):
    with pytest.raises(InputError, match="'grokadamw' cannot be used"):
        make_trainer(optim="grokadamw")


def test_the_top_entropy_tokens_do_not_depend_on_micro_batches(make_trainer, weights_of, device):
    options = {"top_entropy_quantile": 0.3, "optim": "sgd", "max_steps": 1, "use_cpu": device == "cpu", "bf16": False}
    trainers = make_trainer(**options), make_trainer(micro_batch_size=3, **options)
    trainers += (make_trainer(**options | {"top_entropy_quantile": 1.0}),)
    for trainer in trainers:
        trainer.train()
    whole, split, unmasked = (weights_of(trainer)["lm_head.weight"] for trainer in trainers)
    torch.testing.assert_close(split, whole)
    assert not torch.allclose(unmasked, whole)


@pytest.mark.parametrize("trains", [False, True])
def test_a_float32_head_equals_a_float32_product(make_model, make_policy, monkeypatch, device, trains):
    monkeypatch.setattr("elbowroom.grpo_replay.model.forward.float32_head._CPU_BLOCK_WEIGHTS", 200)
    policy = make_policy(make_model().bfloat16().requires_grad_(trains), device, cast_lm_head_to_fp32=True)
    hidden, head = torch.randn(3, 5, 32, device=device, requires_grad=True), policy.model.lm_head
    with policy.running(training=True), torch.autocast(device, torch.bfloat16):
        logits = head(hidden)
    expected, inputs = hidden @ head.weight.float().T, [hidden, head.weight][: 1 + trains]
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.square().sum(), inputs) for value in (logits, expected)))


def test_rollouts_and_training_both_use_the_float32_head(make_trainer, make_model, lora, monkeypatch, device):
    monkeypatch.setattr("elbowroom.grpo_replay.model.hardware.is_native", lambda *_: True)
    trainer = make_trainer(cast_lm_head_to_fp32=True, bf16=True, use_cpu=device == "cpu", peft_config=lora)
    seen = set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: seen.add((logits.dtype, logits.requires_grad)))
    trainer.train()
    assert seen == {(torch.float32, False), (torch.float32, True)}
    lora.target_modules = ["lm_head"]
    with pytest.raises(InputError, match="neither adapted nor quantized"):
        make_trainer(cast_lm_head_to_fp32=True, peft_config=lora)


def test_a_token_averaged_loss_with_sequence_ratios_is_not_gspo(make_trainer, caplog):
    make_trainer(importance_sampling_level="sequence", loss_type="grpo")
    assert "GSPO" not in caplog.text
    make_trainer(importance_sampling_level="sequence")
    assert "This is not GSPO" in caplog.text


def test_log_level_reaches_both_libraries(make_trainer):
    loggers = [logging.getLogger(name) for name in ("elbowroom", "transformers")]
    before = [logger.level for logger in loggers]
    try:
        make_trainer(log_level="error")
        assert [logger.level for logger in loggers] == [logging.ERROR] * 2
    finally:
        for logger, level in zip(loggers, before, strict=True):
            logger.setLevel(level)


def test_any_of_transformers_trackers_gets_the_events(make_trainer, monkeypatch, column):
    seen = []

    class Tracker(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            seen.append((args.project, args.to_sanitized_dict()["max_steps"], model.config.model_type))

        def on_log(self, args, state, control, logs, **_):
            seen.append(logs.get("reward"))

        def on_train_end(self, *_, **__):
            seen.append("end")

    from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

    from elbowroom.grpo_replay.config.validation import TRACKERS

    assert INTEGRATION_TO_CALLBACK.keys() <= set(TRACKERS)
    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "mlflow", Tracker)
    monkeypatch.setattr("elbowroom.grpo_replay.report.trackers.find_spec", lambda _: True)
    (trainer := make_trainer(report_to="mlflow", project="mine")).train()
    assert seen == [("mine", 2, "llama"), *column(trainer, "reward"), None, "end"]
