"""Teach SmolVLM to count the dots in generated pictures, from nothing but a reward for the right number.

python examples/read_pictures.py
"""

import argparse
import random
import re

from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer

SIDE = 256
NUMBERS = ("one", "two", "three", "four")
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def make_row(rng):
    """Draw some dots, each in its own cell of a grid."""
    picture, count, cell = Image.new("RGB", (SIDE, SIDE), "white"), rng.randint(1, len(NUMBERS)), SIDE // 3
    draw = ImageDraw.Draw(picture)
    for place in rng.sample(range(9), count):
        left, top = (cell * index + rng.randint(6, 24) for index in divmod(place, 3))
        size = rng.randint(36, 54)
        draw.ellipse((left, top, left + size, top + size), rng.choice(COLOURS))
    return {"prompt": [{"role": "user", "content": "How many dots are there?"}], "image": picture, "count": count}


def right_count(completions, count):
    """Give 1 if the first number in the answer, as a digit or as a word, is the right one."""
    found = [re.search(rf"\d+|{'|'.join(NUMBERS)}", messages[0]["content"].lower()) for messages in completions]
    return [float(bool(said) and said[0] in (str(n), NUMBERS[n - 1])) for said, n in zip(found, count, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=100, help="pictures to measure success on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", default="read-pictures-output")
    options = parser.parse_args()

    rng = random.Random(options.seed)
    held_out = [make_row(rng) for _ in range(options.held_out)]
    rows = [make_row(rng) for _ in range(4 * options.steps)]
    # One small tile is enough for these pictures. It gives a token for each 64 x 64 pixels.
    processor = AutoProcessor.from_pretrained(
        options.model, do_image_splitting=False, max_image_size={"longest_edge": SIDE}, image_seq_len=(SIDE // 64) ** 2
    )
    config = GRPOConfig(
        options.output_dir,
        model_init_kwargs={"dtype": "float32"},
        freeze_vision_tower=True,
        max_steps=options.steps,
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=6,
        learning_rate=3e-4,
        per_device_eval_batch_size=40,
        num_generations_eval=4,
        logging_steps=5,
        save_strategy="no",
        seed=options.seed,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = GRPOTrainer(options.model, right_count, config, rows, held_out, processor, peft_config=lora)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    print(f"Success on held-out pictures: {before:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    main()
