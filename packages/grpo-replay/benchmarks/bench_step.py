"""Step time and peak memory beside TRL, each trainer in a process of its own, one after the other.

SmolLM2-135M-Instruct in fp32, LoRA rank 16 on all linear layers. A step is 2 prompts of 128 tokens, with 8
completions of 32 tokens by default, and every group has signal. Both trainers get the same script but for the import.
"""

import argparse
import json
import platform
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, GENERATIONS = 2, 128, 8
# The module, the batches that a step is cut into, and other options. TRL is fastest whole, and leanest in pieces.
SETTINGS = {
    "elbowroom": ("elbowroom.grpo_replay", 2, {}),
    "trl-1-batch": ("trl", 1, {"gradient_checkpointing": False}),
    "trl-2-batches": ("trl", 2, {"gradient_checkpointing": False}),
    "trl-2-batches-checkpointing": ("trl", 2, {"gradient_checkpointing": True}),
}


def prompt_texts(tokenizer, count):
    words = ["the", "river", "ran", "past", "a", "small", "house", "where", "people", "kept", "old", "books"]
    rng = random.Random(0)
    texts = ["".join(f" {word}" for word in rng.choices(words, k=PROMPT_TOKENS)) for _ in range(count)]
    assert all(len(tokenizer(text)["input_ids"]) == PROMPT_TOKENS for text in texts)
    return texts


def distinct_rewards(completion_ids, tokens, **_):
    assert [len(ids) for ids in completion_ids] == [tokens] * (PROMPTS * GENERATIONS)
    return [float(index % GENERATIONS) for index in range(len(completion_ids))]


def measure(setting, options):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback

    module_name, batches, extra = SETTINGS[setting]
    library = import_module(module_name)
    if hasattr(library.GRPOConfig, "activation_checkpointing"):  # its name from transformers 5.27 on
        extra = {name.replace("gradient", "activation"): value for name, value in extra.items()}
    on_gpu = options.device == "cuda"
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if on_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    steps = options.steps + 1  # the first warms up
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=not on_gpu,
            bf16=False,
            per_device_train_batch_size=PROMPTS * GENERATIONS // batches,
            gradient_accumulation_steps=batches,
            num_generations=GENERATIONS,
            max_completion_length=options.completion_tokens,
            generation_kwargs={"min_new_tokens": options.completion_tokens},
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            **extra,
        )
        library.GRPOTrainer(
            options.model,
            partial(distinct_rewards, tokens=options.completion_tokens),
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompt_texts(tokenizer, PROMPTS * steps)}),
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        ).train()

    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": [end - start for start, end in pairwise(ends)],
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else rss,
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one to warm up")
    parser.add_argument("--completion-tokens", type=int, default=32)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=SETTINGS, help="measure one setting in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options)))
        return

    seconds, peak = {}, {}
    for setting, (module_name, _, _) in SETTINGS.items():
        if find_spec(module_name) is None:
            print(f"{setting}: not installed, so not compared")
            continue
        run = subprocess.run([sys.executable, *sys.argv, "--only", setting], capture_output=True, text=True)
        if run.returncode:
            if run.returncode == -9 and module_name == "trl":
                print(f"{setting}: killed for running out of memory, so not compared")
                continue
            sys.exit(run.stderr)
        result = json.loads(run.stdout.splitlines()[-1])
        seconds[setting], peak[setting] = statistics.median(result["seconds"]), result["peak_bytes"]
        each = ", ".join(f"{value:.2f}" for value in result["seconds"])
        print(f"{setting:27} {seconds[setting]:6.2f} s a step ({each}), peak {peak[setting] / 1e9:.2f} GB", flush=True)

    print(
        f"{result['hardware']}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    )
    if peers := [setting for setting in seconds if setting != "elbowroom"]:
        speed = min(seconds[peer] for peer in peers) / seconds["elbowroom"]
        memory = peak["elbowroom"] / min(peak[peer] for peer in peers)
        print(f"{speed:.2f} times TRL {version('trl')}'s fastest setting")
        print(f"{memory:.1%} of the memory of its leanest one")


if __name__ == "__main__":
    main()
