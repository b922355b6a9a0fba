"""A task with completions of 65 tokens, and a small model that is first trained on flawed answers to it.

A prompt labels 16 digits: "a 3 b 7 c 4". The answer adds them one by one, modulo 10: "so a 3 3 then b 7 0 and c 4 4".
The linking word is a free choice, so that completions differ as a language model's do. The teacher gets some of the
100 sums wrong more often than right. The reward is 1 if the last digit is the true sum, and says nothing of the steps.
"""

import contextlib
import io
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy

LABELS = list("abcdefghijklmnop")
LINKS = ["so", "then", "and", "next", "now", "plus"]
WORDS = ["<pad>", "<eos>", "=", *"0123456789", *LABELS, *LINKS]
IDS = {word: index for index, word in enumerate(WORDS)}
FLAWED = set(random.Random(0).sample([(total, digit) for total in range(10) for digit in range(10)], 12))
FLAW_RATE, TEACHING_STEPS, HELD_OUT = 0.6, 800, 256
FOLDER = Path(tempfile.gettempdir(), "elbowroom-sums-model")


def row(rng):
    digits = [rng.randrange(10) for _ in LABELS]
    prompt = " ".join(f"{label} {digit}" for label, digit in zip(LABELS, digits, strict=True))
    return {"prompt": f"{prompt} =", "digits": digits}


def rows(count, seed):
    rng = random.Random(seed)
    return [row(rng) for _ in range(count)]


def flawed_answer(digits, rng):
    words, total = [], 0
    for label, digit in zip(LABELS, digits, strict=True):
        total = (total + digit + ((total, digit) in FLAWED and rng.random() < FLAW_RATE)) % 10
        words += [rng.choice(LINKS), label, str(digit), str(total)]
    return [*words, "<eos>"]


def is_right(ids, digits):
    """The answer must have its full length, so that a run cannot make the task a short one."""
    return len(ids) == 4 * len(LABELS) + 1 and list(ids[-2:]) == [IDS[str(sum(digits) % 10)], IDS["<eos>"]]


def model_folder():
    """Train the model on the teacher's answers, unless an earlier run has."""
    if (FOLDER / "model.safetensors").exists():
        return str(FOLDER)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=128, pad_token_id=0, bos_token_id=1, eos_token_id=1, **shape
    )
    config.initializer_range = 0.06
    model, rng = transformers.LlamaForCausalLM(config), random.Random("teacher")
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.98))
    schedule = transformers.get_wsd_schedule(optimizer, 50, TEACHING_STEPS // 3, TEACHING_STEPS)
    for step in range(TEACHING_STEPS):
        texts = [r["prompt"].split() + flawed_answer(r["digits"], rng) for r in (row(rng) for _ in range(16))]
        ids = torch.tensor([[IDS[word] for word in text] for text in texts])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) <= 2 * len(LABELS), -100)
        (loss := model(input_ids=ids, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 99:
            print(f"Teaching, step {step + 1}: loss {loss.item():.3f}", flush=True)
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(FOLDER)
    model.save_pretrained(FOLDER)
    return str(FOLDER)


class Point(NamedTuple):
    """`seconds` leaves out the time of scoring."""

    step: int
    generated_tokens: int
    seconds: float
    accuracy: float


class Scoring(transformers.TrainerCallback):
    """Scores held-out prompts at intervals, at temperature 1 and with transformers' own `generate`."""

    def __init__(self, every, goal):
        self.curve, self.tokens, self._every, self._goal = [], 0, every, goal
        self._held_out, self._plain = rows(HELD_OUT, "held out"), transformers.LlamaForCausalLM.from_pretrained(FOLDER)
        self._base = {name: weight.clone() for name, weight in self._plain.state_dict().items()}

    def reward(self, completion_ids, digits, **_):
        self.tokens += sum(map(len, completion_ids))
        return [float(is_right(*pair)) for pair in zip(completion_ids, digits, strict=True)]

    @torch.no_grad()
    def accuracy(self, trained):
        for name, layer in trained.base_model.model.named_modules():
            if hasattr(layer, "lora_A"):
                change = layer.lora_B.default.weight @ layer.lora_A.default.weight * layer.scaling["default"]
                self._plain.get_submodule(name).weight.copy_(self._base[f"{name}.weight"] + change)
        prompts = torch.tensor([[IDS[word] for word in r["prompt"].split()] for r in self._held_out])
        with torch.random.fork_rng():
            torch.manual_seed(0)
            made = self._plain.generate(prompts, do_sample=True, top_k=0, max_new_tokens=4 * len(LABELS) + 1)
        answers = made[:, prompts.shape[1] :].tolist()
        return statistics.fmean(is_right(ids, r["digits"]) for ids, r in zip(answers, self._held_out, strict=True))

    def on_train_begin(self, *_, **__):
        self._started = time.perf_counter()

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step % self._every and state.global_step < state.max_steps:
            return
        paused = time.perf_counter()
        self.curve.append(Point(state.global_step, self.tokens, paused - self._started, self.accuracy(model)))
        control.should_training_stop |= self.curve[-1].accuracy >= self._goal
        self._started += time.perf_counter() - paused


def train(seed, score_every=10**9, goal=2.0, prompts=4000, **options):
    """Train with GRPO until the last step or a held-out accuracy of `goal`. Return the curve and each step's log."""
    model, scoring = model_folder(), Scoring(score_every, goal)
    defaults = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 72}
    defaults |= {"lr_scheduler_type": "constant", "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = GRPOConfig(folder, seed=seed, use_cpu=True, **defaults | options)
        trainer = GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)(
            model,
            scoring.reward,
            config,
            rows(prompts, seed),
            callbacks=[scoring],
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.train()
    return scoring.curve, [entry for entry in trainer.state.log_history if "reward" in entry]
