"""The `elbowroom-grpo demo` command."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from peft import LoraConfig

from ..config import GRPOConfig
from ..data.rows import excerpt
from ..report.reporter import print_above_bar
from ..trainer.strategy import GRPOStrategy
from ..trainer.trainer import GRPOTrainer
from .demo_task import questions, right_word

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HELD_OUT, _SHOWN = 96, 5


def demo_trainer(output_dir: str, seed: int, **overrides: Any) -> tuple[GRPOTrainer, list[dict[str, Any]]]:
    """Return the demo's trainer and its held-out rows. `overrides` replace `GRPOConfig` options."""
    options: dict[str, Any] = {
        "max_steps": 60,
        "per_device_train_batch_size": 32,
        "num_generations": 8,
        "max_completion_length": 10,
        "learning_rate": 5e-4,
        # Adam's first steps are full-sized whatever the signal, and can end one-word answers before they are rewarded.
        "warmup_steps": 6,
        "scale_rewards": "batch",
        "logging_steps": 5,
        "save_strategy": "no",
    }
    config, rows = GRPOConfig(output_dir, seed=seed, **options | overrides), questions(_HELD_OUT + 1000, seed)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer_class = GRPOStrategy.get_trainer_class(config.sequence_parallel, config.async_grpo)
    return trainer_class(MODEL, right_word, config, rows[_HELD_OUT:], peft_config=lora), rows[:_HELD_OUT]


def demo(output_dir: str, seed: int, **overrides: Any) -> tuple[float, float]:
    """Run the demo, and return the held-out accuracy before and after training."""
    started = time.perf_counter()
    print(f"Teaching {MODEL} to pick the right word of three, and say it alone.")
    trainer, held_out = demo_trainer(output_dir, seed, **overrides)
    before = held_out_accuracy(trainer, held_out, "before")
    trainer.train()
    trainer.save_model()
    after = held_out_accuracy(trainer, held_out, "after")
    print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after, in {time.perf_counter() - started:.0f} s.")
    print(f"The adapter, metrics.jsonl and reward.png are in {output_dir}.")
    return before, after


def held_out_accuracy(trainer: GRPOTrainer, rows: Sequence[dict[str, Any]], when: str) -> float:
    """Print and return the accuracy of greedy answers. An answer is right if it is the right word and no more."""
    answers: list[Any] = []
    rewards: list[float] = []

    def recording_reward(completions: list[Any], **columns: Any) -> list[float]:
        answers.extend(completions)
        rewards.extend(right_word(completions, **columns))
        return rewards[-len(completions) :]

    greedy = replace(
        trainer.args, generation_kwargs={"do_sample": False}, num_generations_eval=1, per_device_eval_batch_size=32
    )
    greedy.async_grpo = False
    GRPOTrainer(trainer.model, recording_reward, greedy, processing_class=trainer.processing_class).evaluate(rows)
    accuracy = statistics.fmean(reward == 1 for reward in rewards)
    print(
        f"\nHeld-out accuracy {when} training: {accuracy:.0%} of {len(rows)} questions "
        f"({statistics.fmean(reward > 0 for reward in rewards):.0%} name the right word, at any length)"
    )
    for row, answer, reward in list(zip(rows, answers, rewards, strict=True))[:_SHOWN]:
        print_above_bar(f"  {'right' if reward == 1 else 'wrong'}  {excerpt(row['prompt'])} -> {excerpt(answer)}")
    print(flush=True)
    return accuracy
