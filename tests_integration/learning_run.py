"""GRPO with a GPU's default options teaches a model with random weights to write high-numbered tokens.

The model is loaded by name. It trains once through LoRA and once whole, and the run fails unless reward rises.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from checkpoints import SHAPES, config_of, write_tokenizer
from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer

VOCABULARY, STEPS, LEAST_RISE = 64, 24, 0.3
# Real widths, with few layers and few words, so that random weights find the task at once.
WIDE = SHAPES["0.5B"] | {"num_hidden_layers": 4, "vocab_size": VOCABULARY}


def share_of_high_tokens(completion_ids, **_):
    return [statistics.fmean(token >= VOCABULARY * 3 // 4 for token in ids) for ids in completion_ids]


def train(folder, shape, with_lora):
    """The trainer after its run, and how far its reward rose."""
    torch.manual_seed(0)
    # At this scale, a frozen head's logits can spread far enough for an adapter to choose among them.
    shape = shape | {"initializer_range": shape["hidden_size"] ** -0.5, "tie_word_embeddings": False}
    AutoModelForCausalLM.from_config(config_of(shape)).save_pretrained(folder)
    write_tokenizer(folder, VOCABULARY)
    # Adam moves each weight by about the rate, so wider layers need a lower one.
    rate = (1.0 if with_lora else 0.3) / shape["hidden_size"]
    options = {"max_steps": STEPS, "learning_rate": rate, "max_completion_length": 8, "gradient_accumulation_steps": 2}
    config = GRPOConfig(folder / "run", logging_steps=1, log_completions=False, disable_tqdm=True, **options)
    rows = [{"prompt": " ".join(map(str, range(3 + index, 5 + 2 * index)))} for index in range(8)]
    adapter = LoraConfig(target_modules="all-linear") if with_lora else None
    trainer = GRPOTrainer(folder, share_of_high_tokens, config, rows, peft_config=adapter)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return trainer, statistics.fmean(rewards[-4:]) - statistics.fmean(rewards[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a narrow model")
    shape, rises = SHAPES["toy"] if parser.parse_args().toy else WIDE, []
    for name, with_lora in (("LoRA", True), ("All weights", False)):
        with tempfile.TemporaryDirectory() as folder:
            trainer, rise = train(Path(folder), shape, with_lora)
        print(f"{name}: reward rose by {rise:.2f} on {trainer.model.device}, with {trainer.model.dtype} weights.")
        rises.append(rise)
    return None if min(rises) > LEAST_RISE else f"Reward did not rise by {LEAST_RISE}."


if __name__ == "__main__":
    sys.exit(main())
