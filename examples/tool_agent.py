"""Teach a small model to play a game of two tool calls. It takes a few minutes on a CPU.

The prompt says which of three rooms has a note, and the note says which has the key. A wrong room loses the game.

    user       Rooms: attic, barn, cellar. The note is in the barn.
    assistant  visit(room: barn)
    tool       The key is in the attic.
    assistant  visit(room: attic)
    tool       You found the key.
    assistant  Done.

SmolLM2 cannot call tools, so a supervised warm-up first shows it games of random visits. That teaches it how to write
a call, but not which room to choose. GRPO teaches that. Success is measured in rooms that neither of them has used.
"""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer

TRAINING_ROOMS = [
    *("attic", "barn", "cellar", "garden", "hall", "kitchen", "library", "office", "shed", "tower"),
    *("bedroom", "chapel", "gym", "lab", "mill", "nursery", "porch", "stable", "studio", "vault"),
]
HELD_OUT_ROOMS = ["basement", "cabin", "closet", "gallery", "garage", "lobby", "school", "shop", "tunnel", "yard"]

# A call such as `visit(room: barn)` has far fewer tokens than one in JSON. A model that was made for tools brings its
# own chat template, and needs neither of these templates. The first writes calls, and the second reads them.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }}("
    "{% for name, value in call.function.arguments.items() %}{{ name }}: {{ value }}{% endfor %})"
    "{% endfor %}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"(?P<name>\w+)\(",
            "close": ")",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


class KeyHunt:
    """The game. Each rollout gets an instance, whose public methods are the model's tools."""

    def reset(self, note: str, key: str, **other_columns) -> None:
        """Start a game from a row of the data."""
        self.note, self.key, self.visits = note, key, []

    def visit(self, room: str) -> str:
        """Look in a room.

        Args:
            room: The room's name.
        """
        self.visits.append(room)
        if self.visits == [self.note]:
            return f"The key is in the {self.key}."
        if self.visits == [self.note, self.key]:
            return "You found the key."
        return "You lost."


def found_note(environments, **_):
    return [float(game.visits[:1] == [game.note]) for game in environments]


def found_key(environments, **_):
    return [float(game.visits == [game.note, game.key]) for game in environments]


def make_rows(all_rooms, count, rng):
    rows = []
    for _ in range(count):
        rooms = rng.sample(all_rooms, 3)
        note, key = rng.sample(rooms, 2)
        question = f"Rooms: {', '.join(rooms)}. The note is in the {note}."
        rows.append({"prompt": [{"role": "user", "content": question}], "rooms": rooms, "note": note, "key": key})
    return rows


def random_game(row, rng):
    """Return the chat of a player who visits two rooms at random."""
    game, chat = KeyHunt(), list(row["prompt"])
    game.reset(**row)
    for room in rng.choices(row["rooms"], k=2):
        chat.append({"role": "assistant", "content": f"visit(room: {room})"})
        chat.append({"role": "tool", "content": game.visit(room)})
    return [*chat, {"role": "assistant", "content": "Done."}]


def tokens_and_labels(chat, tokenizer):
    """Tokenize a chat. The labels leave out all but the assistant's turns."""
    token_ids = tokenizer.apply_chat_template(chat, return_dict=False)
    labels = [-100] * len(token_ids)
    for index, message in enumerate(chat):
        if message["role"] == "assistant":
            start = len(tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True, return_dict=False))
            end = token_ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = token_ids[start:end]
    return torch.tensor(token_ids), torch.tensor(labels)


def load_model(name):
    """Return a model with a new LoRA adapter, and its tokenizer with our chat template."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, lora), AutoTokenizer.from_pretrained(name, chat_template=CHAT_TEMPLATE)


def warm_up(model, tokenizer, chats, batch_size=4):
    """Train the model to write the assistant's turns in some chats."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for start in range(0, len(chats), batch_size):
        batch = [tokens_and_labels(chat, tokenizer) for chat in chats[start : start + batch_size]]
        token_ids = pad_sequence([token_ids for token_ids, _ in batch], batch_first=True)
        labels = pad_sequence([labels for _, labels in batch], batch_first=True, padding_value=-100)
        model(input_ids=token_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20, help="steps of GRPO")
    parser.add_argument("--warm-up-games", type=int, default=80, help="random games to learn a call's format from")
    parser.add_argument("--held-out-games", type=int, default=100, help="games to measure success on")
    parser.add_argument("--output-dir", default="key-hunt")
    options = parser.parse_args()

    set_seed(options.seed)
    rng = random.Random(options.seed)
    model, tokenizer = load_model(options.model)
    warm_up(model, tokenizer, [random_game(row, rng) for row in make_rows(TRAINING_ROOMS, options.warm_up_games, rng)])

    config = GRPOConfig(
        options.output_dir,
        seed=options.seed,
        max_steps=options.steps,
        learning_rate=3e-4,
        per_device_train_batch_size=32,
        num_generations=8,
        per_device_eval_batch_size=50,
        num_generations_eval=1,
        max_completion_length=80,
        max_tool_calling_iterations=2,
        response_template=RESPONSE_TEMPLATE,
        logging_steps=5,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model,
        [found_note, found_key],
        config,
        train_dataset=make_rows(TRAINING_ROOMS, 1000, rng),
        eval_dataset=make_rows(HELD_OUT_ROOMS, options.held_out_games, rng),
        processing_class=tokenizer,
        environment_factory=KeyHunt,
    )
    before = trainer.evaluate()["eval_rewards/found_key/mean"]
    print(f"Held-out success before GRPO: {before:.0%}")
    trainer.train()
    after = trainer.evaluate()["eval_rewards/found_key/mean"]
    print(f"Held-out success after GRPO: {after:.0%}")
    trainer.save_model()


if __name__ == "__main__":
    main()
