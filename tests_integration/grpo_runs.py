"""A GRPO run with savers, held to the same run without them."""

import tempfile
from types import SimpleNamespace
from unittest.mock import patch

from peft import LoraConfig
from transformers import TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy
from elbowroom.grpo_replay.inference.runner import ModelRunner
from elbowroom.grpo_replay.memory import runtime
from elbowroom.grpo_replay.model.policy import Policy
from elbowroom.grpo_replay.report.files import RunFiles
from elbowroom.grpo_replay.trainer.optimizer import OptimizerRunner
from elbowroom.offload_weights import streaming_handle
from measures import Rises, assert_same_result, assert_saved_memory, resident_bytes

SAVERS = {
    "stream": {"weight_budget": "600KiB"},
    "offload": {"offload_activations": True},
    "checkpoint": {"activation_checkpointing": True},
    "pieces": {"micro_batch_size": 2, "rollout_batch_size": 3},
}
OTHERS = {
    "fp8": {"fp8": True},
    "async": {"async_grpo": True, "max_staleness": 0},
    "reference": {"beta": 0.1},
    "split": {"sequence_parallel": True},
    "fsdp": {"fsdp": True},
    "lora": {},
}


def run(model, names, device, callbacks=(), prompt="count on from", **options):
    seen = SimpleNamespace(gradients=[], rows=[], sampled_rows=[], rises=Rises(device))
    scoring, decoding, backward = Policy.scoring, ModelRunner.decode, OptimizerRunner.backward

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            grads = (each.grad for each in model.parameters() if each.requires_grad)
            seen.gradients.append([getattr(each, "to_local", each.detach)().clone() for each in grads])

    def noting_forward(policy, groups, **options):
        seen.rows.append(sum(len(group.completions) for group in groups))
        seen.rises.forward()
        return scoring(policy, groups, **options)

    def noting_rollout(runner, batch):
        seen.sampled_rows.append(batch.shape.rows)
        return decoding(runner, batch)

    def noting_backward(optimizer, loss):
        seen.rises.backward()
        backward(optimizer, loss)

    settings = {"max_steps": 2, "num_generations": 4, "max_completion_length": 9, "learning_rate": 0.05, "optim": "sgd"}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "log_completions": False, "bf16": False}
    settings |= {key: value for name in names for key, value in (SAVERS | OTHERS)[name].items()}
    with (
        tempfile.TemporaryDirectory() as output,
        patch.object(Policy, "scoring", noting_forward),
        patch.object(ModelRunner, "decode", noting_rollout),
        patch.object(OptimizerRunner, "backward", noting_backward),
        patch.object(RunFiles, "plot_reward"),
        patch.object(runtime, "OFFLOAD_BUDGET", 2**14),  # in proportion to the model
    ):
        config = GRPOConfig(output, use_cpu=device == "cpu", **settings | options)
        seen.trainer = trainer = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)(
            model,
            lambda completion_ids, **_: [ids[0] / 40 for ids in completion_ids],
            config,
            [{"prompt": f"{prompt} {n}"} for n in range(8)],
            peft_config=LoraConfig(r=2, target_modules="all-linear") if "lora" in names else None,
            callbacks=[Keep(), *callbacks],
        )
        seen.loss = trainer.train().training_loss
    return seen


def check(folder, names, device):
    got, plain = (run(folder, own, device) for own in (names, [name for name in names if name not in SAVERS]))
    assert_same_result(got, plain, names, device)
    for seen in (got, plain) if "lora" in names else ():  # where the reference and the sampler share the frozen base
        trainer, handle = seen.trainer, streaming_handle(seen.trainer.model)
        others = [trainer._collector.policy, *([trainer._learner.reference._trained] if "reference" in names else [])]
        seen.weight_bytes = resident_bytes(trainer.model, *(each.model for each in others))
        seen.weight_bytes += handle.stats.window_bytes if handle else 0
        seen.wide_bytes = 4 * sum(each.numel() for each in trainer.model.parameters())
        assert seen.weight_bytes < 1.05 * seen.wide_bytes
    got.offloaded_bytes = "offload" in names and got.trainer._memory.offloader.stats.offloaded_bytes
    assert_saved_memory(got, plain, names, device)
    if "pieces" in names:
        assert max(got.rows) == 2 < max(plain.rows)
        assert max(got.sampled_rows) == 3 < max(plain.sampled_rows)
