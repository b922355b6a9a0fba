"""Step time and peak memory beside TRL, each trainer in a process of its own, one after the other.

SmolLM2-135M-Instruct in fp32, LoRA rank 16 on all linear layers. By default a step is 2 prompts of 128 tokens,
with 8 completions of 32 tokens. Every group has signal. Both trainers get the same script but for the import.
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
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS = 2, 128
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
    times, rows = [], PROMPTS * options.generations  # Each step notes its start, its rollout's end, and its end.

    def note(*_, **__):
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    class Clock(TrainerCallback):
        on_step_begin = on_step_end = note

    def distinct_rewards(completion_ids, **_):
        note()
        assert [len(ids) for ids in completion_ids] == [options.completion_tokens] * rows
        return [float(index % options.generations) for index in range(rows)]

    steps = options.steps + 1  # the first warms up
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=not on_gpu,
            bf16=False,
            per_device_train_batch_size=rows // batches,
            gradient_accumulation_steps=batches,
            num_generations=options.generations,
            max_completion_length=options.completion_tokens,
            generation_kwargs={"min_new_tokens": options.completion_tokens},
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            **extra,
        )
        library.GRPOTrainer(
            options.model,
            distinct_rewards,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": prompt_texts(tokenizer, PROMPTS * steps)}),
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
        ).train()

    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": [end - start for start, end in zip(times[3::3], times[5::3], strict=True)],
        "rollout": [end - start for start, end in zip(times[3::3], times[4::3], strict=True)],
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else rss,
        "hardware": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="timed steps, after one to warm up")
    parser.add_argument("--completion-tokens", type=int, default=32)
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--skip", choices=SETTINGS, nargs="*", default=[], help="settings to leave out")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=SETTINGS, help="measure one setting in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options)))
        return

    seconds, rollout, peak = {}, {}, {}
    for setting, (module_name, _, _) in SETTINGS.items():
        if setting in options.skip or find_spec(module_name) is None:
            print(f"{setting}: skipped or not installed, so not compared")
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
        rollout[setting] = statistics.median(result["rollout"])
        figures = f"rollout {rollout[setting]:.2f} s, peak {peak[setting] / 1e9:.2f} GB"
        print(f"{setting:27} {seconds[setting]:6.2f} s a step ({each}), {figures}", flush=True)

    print(
        f"{result['hardware']}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    )
    if peers := [setting for setting in seconds if setting != "elbowroom"]:
        speed = min(seconds[peer] for peer in peers) / seconds["elbowroom"]
        memory = peak["elbowroom"] / min(peak[peer] for peer in peers)
        print(f"{speed:.2f} times TRL {version('trl')}'s fastest setting")
        print(f"{min(rollout[peer] for peer in peers) / rollout['elbowroom']:.2f} times its fastest rollout")
        print(f"{memory:.1%} of the memory of its leanest one")


if __name__ == "__main__":
    main()
