"""For test_parallel: runs each case on however many ranks it is started with, and writes what came of it."""

import json
import os
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy
from elbowroom.grpo_replay.config.launcher import world
from elbowroom.grpo_replay.distributed.sharding import gathered
from elbowroom.grpo_replay.model.weights import trainable
from elbowroom.grpo_replay.report.files import RunFiles

SPLIT = {"sequence_parallel": True}
PATCHY = {"replay_buffer_size": 4, "max_rerolls": 1, "reroll_delay": 1, "max_steps": 5}
CASES = {
    "ddp": {"beta": 0.1, "eval_strategy": "epoch"},
    "ddp, with groups skipped and replayed": PATCHY | {"lora": True},
    "ddp, async": {"async_grpo": True, "max_staleness": 0, "num_iterations": 2},
    "fsdp": {"fsdp": True, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "eval_strategy": "epoch"},
    "fsdp, with groups skipped and replayed": PATCHY | {"fsdp": True, "lora": True, "activation_checkpointing": True},
    "fsdp, lora and a reference": {"fsdp": True, "lora": True, "beta": 0.1, "optim": "adamw_torch_fused"},
    "fsdp, an adapter that edits its base, and a reference": {"fsdp": True, "lora": "olora", "beta": 0.1},
    "split": SPLIT | {"entropy_coef": 0.1, "loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.1},
    "split, with groups skipped and replayed": SPLIT | PATCHY | {"lora": True, "activation_checkpointing": True},
    "split, with a rank that holds only the prompt": SPLIT | {"max_completion_length": 1, "fsdp": True},
    "ddp, with a share replayed": {"replay_share": 0.5, "skip_prompts_after": 1, "max_steps": 5},
    "ddp, on vLLM": {"use_vllm": True, "eval_strategy": "epoch"},
    "fsdp, on vLLM with LoRA merged": {"use_vllm": True, "fsdp": True, "lora": True},
    "ddp, in an environment": {"agent": True, "beta": 0.1, "eval_strategy": "epoch"},
    "fsdp, in an environment": {"agent": True, "fsdp": True},
    "split, in an environment": SPLIT | {"agent": True, "loss_type": "grpo"},
    "ddp, with images": {"images": True, "beta": 0.1, "num_iterations": 3},
    "fsdp, with images": {"images": True, "fsdp": True, "freeze_vision_tower": True, "num_iterations": 3},
}
VISION = runpy.run_path(str(Path(__file__).with_name("vision_models.py")))
AGENTS = runpy.run_path(str(Path(__file__).with_name("agent_models.py")))
ROWS = [{"prompt": f"{'x' * (n % 3 * 5)}{n}="} for n in range(10)]


def reward(completion_ids, prompts, **_):
    return [len(prompt) % 2 * (ids[0] + len(ids)) / 50 for ids, prompt in zip(completion_ids, prompts, strict=True)]


def failing_on_rank_1(trainer_state, **columns):
    assert (world()[0], trainer_state.global_step) != (1, 1)
    return reward(**columns)


def trainer_for(model, folder, options, reward=reward, **arguments):
    options = dict(options)
    start = "gaussian" if (start := options.pop("lora", None)) is True else start
    lora = start and peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=start)
    teams = 1 if options.get("sequence_parallel") else world()[1]
    settings = {
        "num_generations": 4,
        "per_device_train_batch_size": 8 // teams,
        "max_completion_length": 6,
        "max_steps": 3,
    }
    settings |= {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 2.0, "logging_steps": 1, "save_steps": 2}
    settings |= {
        "per_device_eval_batch_size": 8 // world()[1],
        "disable_tqdm": True,
        "log_completions": False,
        "bf16": False,
    }
    model, rows = str(model), ROWS
    if options.get("use_vllm"):  # test_parallel has started the server.
        settings |= {"vllm_server_base_url": os.environ["STAND_IN_URL"], "max_completion_length": 3}
    if options.pop("agent", False):
        model, rows, settings["max_completion_length"] = AGENTS["make_model"](), AGENTS["rows"](), 60
        arguments |= {"processing_class": AGENTS["make_tokenizer"](), "environment_factory": AGENTS["Counter"]}
    if options.pop("images", False):
        model, rows = VISION["make_model"]("qwen3_vl"), VISION["rows"](6, most_images=2)
        arguments |= {"processing_class": VISION["make_processor"]("qwen3_vl")}
    config = GRPOConfig(folder, **settings | options)
    kind = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)
    return kind(model, reward, config, rows, rows[:3], peft_config=lora, **arguments)


def outcome(model, folder, options, resume=None):
    gradients = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(
                {
                    name: each.cpu().clone()
                    for name, each in gathered({n: w.grad for n, w in trainable(model).items()}).items()
                }
            )

    (trainer := trainer_for(model, folder, options, callbacks=[Keep()])).train(resume)
    trainer.save_model()
    logs = [
        {k: v for k, v in entry.items() if "time" not in k and "second" not in k} for entry in trainer.state.log_history
    ]
    return {"gradients": gradients, "logs": json.dumps(logs)}


def saved_bytes(model, folder):
    """By the policy's forward, apart from weights."""
    trainer, storages = (
        trainer_for(
            model,
            folder,
            SPLIT | {"max_steps": 1, "max_completion_length": 40},
            lambda completion_ids, **_: [ids[0] for ids in completion_ids],
        ),
        {},
    )
    weights = {each.untyped_storage().data_ptr() for each in trainer.model.parameters()}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        trainer.train()
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


if __name__ == "__main__":
    RunFiles.plot_reward = lambda _: None
    model, root, rank = sys.argv[1], Path(sys.argv[2]), world()[0]
    results = {"saved bytes": saved_bytes(model, root / "bytes")}
    for name, options in CASES.items():
        results[name] = outcome(model, root / name, options)
        results[f"{name}, resumed"] = outcome(model, root / f"{name}, resumed", options, root / name / "checkpoint-2")
    with pytest.raises(
        (RuntimeError, ValueError), match=["Rank 1 failed with .*ZeroDivision", "raised ZeroDivision"][rank]
    ):
        trainer_for(model, root / "failing", {}, lambda **columns: [1 / (1 - rank)] * len(columns["prompts"])).train()
    for name in ("ddp", "fsdp"):  # One rank's fault is saved by all.
        with pytest.raises((RuntimeError, ValueError), match="Saved at step 1"):
            trainer_for(model, root / f"{name}, cut short", CASES[name], failing_on_rank_1).train()
        results[f"{name}, cut short"] = outcome(model, root / f"{name}, cut short", CASES[name], True)
    with pytest.raises(ValueError, match="`sequence_parallel` needs shared prompts"):
        trainer_for(model, root / "failing", SPLIT | {"share_prompts": False})
    torch.save(results, root / f"{rank}.pt")
