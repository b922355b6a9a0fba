"""Teach SmolVLM to find the circle among squares in generated pictures, from a reward for naming its colour.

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
COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
QUESTION = [{"role": "user", "content": "What color is the circle?"}]


def make_row(rng):
    """Draw a circle and two squares in different colours, each in its own quarter of the picture."""
    picture, colours = Image.new("RGB", (SIDE, SIDE), "white"), rng.sample(COLOURS, 3)
    draw = ImageDraw.Draw(picture)
    shapes = draw.ellipse, draw.rectangle, draw.rectangle
    for shape, colour, quarter in zip(shapes, colours, rng.sample(range(4), 3), strict=True):
        left, top = (SIDE // 2 * index + rng.randint(8, 28) for index in divmod(quarter, 2))
        size = rng.randint(70, 95)
        shape((left, top, left + size, top + size), colour)
    return {"prompt": QUESTION, "image": picture, "colour": colours[0]}


def right_colour(completions, colour):
    """Give 1 if the answer names the circle's colour, and no other."""
    named = [set(re.findall("|".join(COLOURS), messages[0]["content"].lower())) for messages in completions]
    return [float(names == {expected}) for names, expected in zip(named, colour, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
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
        max_completion_length=8,
        learning_rate=3e-4,
        per_device_eval_batch_size=40,
        num_generations_eval=4,
        logging_steps=5,
        save_strategy="no",
        seed=options.seed,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = GRPOTrainer(options.model, right_colour, config, rows, held_out, processor, peft_config=lora)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    print(f"Success on held-out pictures: {before:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    main()
