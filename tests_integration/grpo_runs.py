"""A GRPO run with savers, held to the same run without them. As a script, it does so on several ranks."""

import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
from peft import LoraConfig
from transformers import TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy
from elbowroom.grpo_replay.memory import savers
from elbowroom.grpo_replay.model.policy import Policy
from elbowroom.grpo_replay.report.files import RunFiles
from elbowroom.offload_weights import streaming_handle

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


def run(folder, names, device):
    seen, scoring = SimpleNamespace(gradients=[], rows=[], forwards=0), Policy.scoring

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            grads = (each.grad for each in model.parameters() if each.requires_grad)
            seen.gradients.append([getattr(each, "to_local", each.detach)().clone() for each in grads])

    def noting(policy, groups, **options):
        seen.rows += [sum(len(group.completions) for group in groups)] * options["training"]
        return scoring(policy, groups, **options)

    options = {"max_steps": 2, "num_generations": 4, "max_completion_length": 5, "learning_rate": 0.05, "optim": "sgd"}
    options |= {"save_strategy": "no", "disable_tqdm": True, "log_completions": False, "bf16": False}
    options |= {key: value for name in names for key, value in (SAVERS | OTHERS)[name].items()}
    with (
        tempfile.TemporaryDirectory() as output,
        patch.object(Policy, "scoring", noting),
        patch.object(RunFiles, "plot_reward"),
        patch.object(savers, "OFFLOAD_BUDGET", 2**14),  # in proportion to the model
    ):
        config = GRPOConfig(output, use_cpu=device == "cpu", **options)
        trainer = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)(
            str(folder),
            lambda completion_ids, **_: [ids[0] / 40 for ids in completion_ids],
            config,
            [{"prompt": f"count on from {n}"} for n in range(8)],
            peft_config=LoraConfig(r=2, target_modules="all-linear") if "lora" in names else None,
            callbacks=[Keep()],
        )
        seen.loss, seen.trainer = trainer.train().training_loss, trainer
    return seen


def check(folder, names, device):
    got, plain = run(folder, names, device), run(folder, [name for name in names if name not in SAVERS], device)
    tolerance = {"rtol": 1e-3, "atol": 1e-5} if "pieces" in names or device == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close([got.loss, got.gradients], [plain.loss, plain.gradients], **tolerance)
    assert any(each.any() for each in got.gradients[-1])
    model = got.trainer.model
    if "stream" in names:
        stats = streaming_handle(model).stats
        assert stats.peak_bytes <= stats.budget_bytes < stats.streamed_bytes
    if "offload" in names:
        assert got.trainer._savers.offloader.stats.offloaded_bytes
    if "pieces" in names:
        assert max(got.rows) == 2 < max(plain.rows)
    if "checkpoint" in names:
        assert any(vars(each).get("gradient_checkpointing") for each in model.modules())
    if "fp8" in names:
        assert sum(each.nbytes for each in model.parameters()) < sum(each.numel() for each in model.parameters()) * 2


if __name__ == "__main__":
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    check(sys.argv[1], [*SAVERS, "lora", "fp8", "async", "reference"], device)
    check(sys.argv[1], [*SAVERS, "lora", "fp8", "split"], device)
    check(sys.argv[1], ["offload", "checkpoint", "pieces", "fsdp", "reference"], device)
