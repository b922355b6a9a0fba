"""Generated tokens a second on a GPU, beside transformers' `generate` and `generate_batch`.

The models have Qwen3's shapes, random bf16 weights and LoRA of rank 16. Nothing is downloaded. There are 8 prompts with
8 completions each. Random weights have no sense of an ending, so 1 token in `--mean-length` counts as a stop token.
That gives uneven lengths, which every engine draws from the same distribution.
"""

import argparse
import gc
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, Qwen3Config

from elbowroom.grpo_replay import GRPOConfig
from elbowroom.grpo_replay.config.settings import HardwareSettings, PolicySettings
from elbowroom.grpo_replay.inference.engine import LocalEngine
from elbowroom.grpo_replay.inference.sampler import Sampling
from elbowroom.grpo_replay.model.hardware import choose_hardware
from elbowroom.grpo_replay.model.policy import Policy

NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
NAMES += ("head_dim", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "1.7B": (2048, 6144, 28, 16, 8, 128, 151936, True),
    "8B": (4096, 12288, 36, 32, 8, 128, 151936, False),
    "toy": (32, 32, 1, 2, 1, 16, 64, True),
}


def ours(model, prompts, stop_ids, options):
    config = GRPOConfig()
    policy = Policy(model, PolicySettings.of(config), choose_hardware(HardwareSettings.of(config)))
    engine = LocalEngine(policy, Sampling(frozenset(stop_ids), options.completion))

    def run(tokens):
        engine._limit._wanted = tokens
        return [len(c.token_ids) for group in engine.generate(prompts, options.generations, 0) for c in group]

    return run


def generation_config(stop_ids, tokens):
    return GenerationConfig(do_sample=True, top_k=0, max_new_tokens=tokens, eos_token_id=stop_ids, pad_token_id=1)


def generate(model, prompts, stop_ids, options):
    ids = torch.tensor(prompts, device="cuda").repeat_interleave(options.generations, 0)

    def run(tokens):
        with torch.autocast("cuda", torch.bfloat16):
            rows = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=generation_config(stop_ids, tokens),
            )
        is_stop = torch.isin(rows[:, ids.shape[1] :], torch.tensor(stop_ids, device="cuda"))
        return ((is_stop.cumsum(1) == 0).sum(1) + is_stop.any(1)).tolist()

    return run


def generate_batch(model, prompts, stop_ids, options):
    inputs = [prompt for prompt in prompts for _ in range(options.generations)]
    # By default its cache takes the whole card, which a simulated one does not have.
    sizes = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32) if "toy" in options.shapes else None

    def run(tokens):
        results = model.get_base_model().generate_batch(inputs, generation_config(stop_ids, tokens), sizes)
        assert len(results) == len(inputs), f"it finished {len(results)} of {len(inputs)} completions"
        return [len(result.generated_tokens) for result in results.values()]

    return run


def timed(action):
    torch.cuda.synchronize()
    started, result = time.perf_counter(), action()
    torch.cuda.synchronize()
    return time.perf_counter() - started, result


def least_seconds(model, lengths, options):
    """The time that this card's measured bandwidth needs for the weights at each step, and for the cached tokens."""
    source = torch.empty(2**30 if options.completion > 16 else 2**10, dtype=torch.uint8, device="cuda")
    target, config = torch.empty_like(source), model.config
    bandwidth = 2 * source.nbytes / min(timed(lambda: target.copy_(source))[0] for _ in range(5))
    weights = 2 * sum(weight.numel() for weight in model.parameters())
    weights -= 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    groups = [lengths[at : at + options.generations] for at in range(0, len(lengths), options.generations)]
    tokens = sum(length * (length - 1) // 2 for length in lengths) + options.prompt * sum(map(max, groups))
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return (max(lengths) * weights + tokens * token_bytes) / bandwidth


def compare(shape, options):
    config = Qwen3Config(**dict(zip(NAMES, SHAPES[shape], strict=True)))
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).eval()
    prompts = torch.randint(2, config.vocab_size, (options.prompts, options.prompt)).tolist()
    stop_ids, speeds = list(range(0, config.vocab_size, options.mean_length)), {}
    for engine in (ours, generate, generate_batch):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            (run := engine(model, prompts, stop_ids, options))(4)  # This warms up.
            seconds, lengths = timed(lambda run=run: run(options.completion))
        except Exception as error:
            if engine is ours:
                raise
            print(f"{shape}, {engine.__name__}: not compared ({type(error).__name__}: {error})", flush=True)
            continue
        speeds[engine] = sum(lengths) / seconds
        note = f"ours is {speeds[ours] / speeds[engine]:.2f} times that"
        if engine is ours:
            note = f"{least_seconds(model, lengths, options) / seconds:.0%} of what the memory's bandwidth allows"
        print(f"{shape}, {engine.__name__}: {sum(lengths)} tokens, {speeds[engine]:.0f} a second, {note}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=SHAPES, nargs="+", default=["1.7B", "8B"])
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--completion", type=int, default=1024, help="the most tokens")
    parser.add_argument("--mean-length", type=int, default=1024, help="of a completion that had no limit")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}", flush=True)
    for shape in options.shapes:
        compare(shape, options)


if __name__ == "__main__":
    main()
