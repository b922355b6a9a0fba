import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from transformers import HfArgumentParser, IntervalStrategy, TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.config.trl_options import ABSENT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deepspeed": "zero3.json"}, "`deepspeed` is not supported. Set `fsdp=True`"),
        ({"use_vllm": True, "vllm_mode": "colocate", "async_grpo": True}, "cannot go with a colocated vLLM"),
        ({"replay_share": 0.5}, "has 1, and a share of 0.5 rounds to 0"),
        ({"replay_share": 0.75, "gradient_accumulation_steps": 4, "replay_buffer_size": 2}, "must be 0 or at least"),
        ({"replay_share": 0.5, "steps_per_generation": 4, "num_iterations": 3}, "lasts 12 steps"),
        ({"replay_share": 0.9, "per_device_train_batch_size": 16}, "has 2, and a share of 0.9 rounds to 2"),
        ({"fsdp": "full_shard offload"}, "`fsdp` must be"),
        ({"fsdp": True, "async_grpo": True}, "`fsdp` cannot be used with `async_grpo`"),
        ({"learning_rat": 1}, "no option `learning_rat`. Did you mean `learning_rate`"),
        ({"no_cuda": True}, "`no_cuda`.*`use_cpu`"),
        ({"loss_type": "ppo"}, "`loss_type` must be one of .* not 'ppo'"),
        ({"report_to": ["aim"]}, "not 'aim'"),
        ({"optim": "lomo"}, "steps before a gradient is whole"),
        ({"optim_args": "amsgrad=true"}, "`optim_args` would be ignored"),
        ({"optim": "sgd", "optim_args": "momentum"}, "must have the form"),
        ({"optim": "adamw_torch_8bit", "offload_optimizer": True}, "is for torch's AdamW and SGD"),
        ({"use_vllm": True, "vllm_tensor_parallel_size": 2}, "must be 1 for a colocated vLLM"),
        ({"loss_type": "vespo", "use_vllm": True}, "'token_truncate' or 'token_mask'"),
        ({"generation_kwargs": {"num_beams": 2}}, "`num_beams`"),
        ({"generation_kwargs": {"top_p": 2}}, "`top_p` must be at most 1"),
        ({"temperature": 0}, "`temperature` must be above 0"),
        ({"learning_rate": "1e-5"}, "`learning_rate` must be a number"),
        ({"beta": float("nan")}, "`beta` must be a number"),
        ({"max_steps": 2.5}, "`max_steps` must be a whole number"),
        ({"num_generations": 1}, "`num_generations` must be at least 2"),
        ({"num_generations": 3, "steps_per_generation": 1}, "divisible by `num_generations`"),
        ({"generation_batch_size": 12}, "multiple of `per_device_train_batch_size`"),
        ({"generation_batch_size": 16, "steps_per_generation": 4}, "not both"),
        ({"bf16": True, "fp16": True}, "not both"),
        ({"gradient_checkpointing": True, "activation_checkpointing": False}, "disagree"),
        ({"logging_steps": 2.5}, "`logging_steps` must be a whole number"),
    ],
)
def test_refusals_name_the_option(options, message):
    with pytest.raises(ValueError, match=message):
        GRPOConfig(**options)


def test_an_absent_option_cannot_be_set_later_either():
    config = GRPOConfig(ignore_data_skip=False)
    with pytest.raises(ValueError, match="`ignore_data_skip`"):
        config.ignore_data_skip = True


def test_values_are_settled_as_in_trl():
    config = GRPOConfig(
        Path("out"),
        gradient_accumulation_steps=numpy.int64(4),
        gradient_checkpointing=True,
        scale_rewards=False,
        eval_strategy=IntervalStrategy.STEPS,
        model_init_kwargs='{"revision": "v1"}',
        generation_kwargs={"temperature": 0.5},
    )
    assert (config.generation_batch_size, config.steps_per_generation, config.eval_steps) == (32, 4, 10)
    assert (config.output_dir, config.scale_rewards, config.activation_checkpointing) == ("out", "none", True)
    assert (config.model_init_kwargs, config.temperature) == ({"revision": "v1"}, 0.5)
    assert pickle.loads(pickle.dumps(config)) == dataclasses.replace(config) == GRPOConfig(**config.to_dict())


def test_scripts_can_extend_it_and_parse_it_with_transformers():
    @dataclasses.dataclass
    class Extended(GRPOConfig):
        notes: str = ""

    assert Extended(notes="mine", use_vllm=False).notes == "mine"
    flags = ["--beta", "0.1", "--notes", "x", "--bf16", "--report_to", "none", "--max_completion_length", "9"]
    (parsed,) = HfArgumentParser(Extended).parse_args_into_dataclasses(flags)
    assert (parsed.beta, parsed.notes, parsed.bf16, parsed.max_completion_length) == (0.1, "x", True, 9)


def test_the_command_line_starts_without_torch():
    script = "import sys, elbowroom.grpo_replay.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_options_that_are_assigned_later_are_checked_and_take_effect(make_model, tokenizer, digit_reward):
    config = GRPOConfig(use_cpu=True, gradient_checkpointing=False)
    config.gradient_checkpointing, config.report_to, config.per_device_train_batch_size = True, "none", 16
    config.note_of_my_own = "kept"
    trainer = GRPOTrainer(make_model(), digit_reward, config, processing_class=tokenizer)
    assert trainer.model.model.layers[0].gradient_checkpointing
    assert (config.generation_batch_size, config.report_to) == (16, [])
    assert dataclasses.replace(config, per_device_train_batch_size=8).generation_batch_size == 8

    for name in ("logging_dir", "learning_rte"):
        with pytest.raises(ValueError, match=f"no option `{name}`"):
            setattr(config, name, 0.5)
    config.num_generations, config.generation_batch_size = 32, 16
    with pytest.raises(ValueError, match="must be divisible by `num_generations`"):
        GRPOTrainer(make_model(), digit_reward, config, processing_class=tokenizer)


def test_transformers_parser_reads_a_mapping_as_json():
    (config,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(["--model_init_kwargs", '{"dtype": "auto"}'])
    assert config.model_init_kwargs == {"dtype": "auto"}


def test_help_describes_every_option():
    for option in (field for field in dataclasses.fields(GRPOConfig) if field.name not in ABSENT):
        assert f" {option.name}: " in GRPOConfig.__doc__
        assert option.metadata["help"].endswith((".", '."'))


def test_reading_the_device_starts_no_process_group(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_: pytest.fail("a group was started"))
    config = GRPOConfig(use_cpu=True)
    assert (config.device.type, config.n_gpu, config.world_size, config.process_index) == ("cpu", 0, 2, 1)


def test_a_callback_can_schedule_the_loss_and_the_reward_weights(make_trainer, column):
    class Schedule(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            args.entropy_coef, args.reward_weights = state.global_step + 1.0, [10.0 * state.global_step]

    trainer = make_trainer(reward=lambda prompts: [1.0] * len(prompts), entropy_coef=0.5, callbacks=[Schedule()])
    trainer.train()
    assert (column(trainer, "entropy_coef"), column(trainer, "reward")) == ([1, 2], [0, 10])


def test_an_entropy_bonus_that_starts_later_has_a_gradient(make_trainer, column):
    trainer = make_trainer(reward=lambda prompts: [1.0] * len(prompts))
    trainer.args.entropy_coef = 0.1
    trainer.train()
    assert min(column(trainer, "grad_norm")) > 0


def test_a_kl_penalty_cannot_start_later(make_trainer):
    (trainer := make_trainer()).args.beta = 0.1
    with pytest.raises(ValueError, match="has no reference model"):
        trainer.train()
