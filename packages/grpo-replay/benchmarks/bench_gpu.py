"""A GRPO step's time and memory on a GPU, beside a plain loop that samples with transformers' `generate`.

The model has Qwen2.5-1.5B's shape, random bf16 weights and LoRA of rank 16. A step is 2 prompts with 8 completions
each, all of full length. Nothing is downloaded.
"""

import argparse
import gc
import statistics
import tempfile
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config, TrainerCallback

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from random_models import EOS, number_tokenizer

PROMPTS, GENERATIONS = 2, 8


class Clock(TrainerCallback):
    """Notes when each step begins, when its rollout ends, and when it ends."""

    def __init__(self):
        self.times = []

    def note(self, *_, **__):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_step_begin = on_step_end = note

    def reward(self, prompts, **_):
        self.note()
        return [float(index % GENERATIONS) for index in range(len(prompts))]

    def medians(self):
        """The seconds of a rollout and of a whole step. The first step only warms up."""
        starts, rollouts, ends = (self.times[3 + offset :: 3] for offset in range(3))
        return [statistics.median(b - a for a, b in zip(starts, stops, strict=True)) for stops in (rollouts, ends)]


def make_model(options):
    shape = {"hidden_size": options.width, "intermediate_size": options.width * 35 // 6, "num_key_value_heads": 2}
    shape |= {"num_attention_heads": max(options.width // 128, 2), "num_hidden_layers": options.layers}
    config = Qwen2Config(**shape, vocab_size=options.vocabulary, tie_word_embeddings=True, eos_token_id=EOS)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


def ours(model, prompts, clock, options):
    lengths = {"max_completion_length": options.completion, "generation_kwargs": {"min_new_tokens": options.completion}}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "log_completions": False}
    rows = [{"prompt": " ".join(map(str, prompt))} for prompt in prompts.tolist()]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(folder, gradient_accumulation_steps=PROMPTS, max_steps=options.steps + 1, **lengths | quiet)
        GRPOTrainer(model, clock.reward, config, rows, processing_class=number_tokenizer(), callbacks=[clock]).train()


def plain_loop(model, prompts, clock, options):
    """One `generate` for all rows, then a forward and backward for each group, with logits for its completions."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    ids, length = prompts.repeat_interleave(GENERATIONS, 0).cuda(), options.completion
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": length, "max_new_tokens": length, "pad_token_id": EOS}
    for _ in range(options.steps + 1):
        clock.note()
        with torch.autocast("cuda", torch.bfloat16):
            sampled = model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **sampling)
        rewards = torch.tensor(clock.reward(sampled), device="cuda").view(PROMPTS, GENERATIONS)
        for rows, own in zip(sampled.split(GENERATIONS), rewards, strict=True):
            with torch.autocast("cuda", torch.bfloat16):
                logits = model.train()(input_ids=rows[:, :-1], logits_to_keep=length, use_cache=False).logits
            logps = logits.log_softmax(-1, dtype=torch.float32).gather(2, rows[:, -length:, None])[..., 0]
            (-(logps.mean(1) * (own - own.mean()) / own.std()).mean() / PROMPTS).backward()
            del logits, logps
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.note()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--completion", type=int, default=192, help="tokens")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    options = parser.parse_args()
    prompts = torch.randint(4, 64, (PROMPTS, options.prompt), generator=torch.Generator().manual_seed(0))
    figures = []
    for name, run in (("elbowroom", ours), ("generate and a plain loop", plain_loop)):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        run(make_model(options), prompts, clock := Clock(), options)
        (rollout, step), peak = clock.medians(), torch.cuda.max_memory_allocated()
        figures.append((rollout, step, peak))
        memory = f"{peak / 2**30:.2f} GiB allocated, {torch.cuda.max_memory_reserved() / 2**30:.2f} reserved"
        print(f"{name}: rollout {rollout:.2f} s, step {step:.2f} s, {memory}", flush=True)
    rollout, step, peak = (theirs / own for own, theirs in zip(*figures, strict=True))
    print(f"Rollout is {rollout:.2f} times as fast, and a step {step:.2f} times, in {1 / peak:.0%} of the memory.")
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}")


if __name__ == "__main__":
    main()
