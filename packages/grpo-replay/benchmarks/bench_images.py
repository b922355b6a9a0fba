"""Step time and peak memory on images beside TRL, each trainer in a process of its own, one after the other.

SmolVLM-256M-Instruct in fp32, with LoRA of rank 16. A step is one picture of 640 x 480 with 8 completions of 32 tokens.
Both trainers get the same script but for the import.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.metadata import version

GENERATIONS = 8
# The module, the batches that a step is cut into, and whether to checkpoint. TRL is leanest in pieces.
SETTINGS = {
    "elbowroom": ("elbowroom.grpo_replay", 1, None),
    "elbowroom-budget": ("elbowroom.grpo_replay", 1, None),
    "trl-1-batch": ("trl", 1, False),
    "trl-8-batches": ("trl", 8, False),
    "trl-8-batches-checkpointing": ("trl", 8, True),
}
TARGETS = {"frozen": r".*text_model.*_proj", "adapted": "all-linear"}


def measure(setting, options):
    from datasets import Dataset
    from peft import LoraConfig
    from PIL import Image
    from transformers import AutoProcessor, TrainerCallback

    module_name, batches, checkpoints = SETTINGS[setting]
    library, times, rng = import_module(module_name), [], random.Random(0)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    def distinct_rewards(completion_ids, **_):
        assert [len(ids) for ids in completion_ids] == [options.completion_tokens] * GENERATIONS
        return list(map(float, range(GENERATIONS)))

    steps, question = options.warm_up + options.steps, [{"role": "user", "content": "what is in this picture?"}]
    pictures = [Image.frombytes("RGB", (40, 30), rng.randbytes(3600)).resize((640, 480)) for _ in range(steps)]
    size = {"size": {"longest_edge": options.longest_edge}} if options.longest_edge else {}
    is_renamed = hasattr(library.GRPOConfig, "activation_checkpointing")  # That is its name from transformers 5.27 on.
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=GENERATIONS // batches,
            gradient_accumulation_steps=batches,
            num_generations=GENERATIONS,
            max_completion_length=options.completion_tokens,
            generation_kwargs={"min_new_tokens": options.completion_tokens},
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            **{"activation_checkpointing" if is_renamed else "gradient_checkpointing": checkpoints},
            **({"memory_budget": options.budget} if setting == "elbowroom-budget" else {}),
        )
        library.GRPOTrainer(
            options.model,
            distinct_rewards,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": [question] * steps, "image": pictures}),
            processing_class=AutoProcessor.from_pretrained(options.model, padding_side="left", **size),
            peft_config=LoraConfig(r=16, target_modules=TARGETS[options.tower]),
            callbacks=[Clock()],
        ).train()
    seconds = [end - start for start, end in zip(times[::2], times[1::2], strict=True)]
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds[options.warm_up :], "peak_bytes": rss}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tower", choices=TARGETS, default="frozen", help="whether LoRA covers the vision tower")
    parser.add_argument("--longest-edge", type=int, help="the processor's size, if not its own: 1024 gives 5 tiles")
    parser.add_argument("--steps", type=int, default=1, help="timed steps")
    parser.add_argument("--warm-up", type=int, default=1, help="steps before those")
    parser.add_argument("--budget", default="2GiB", help="for the setting that has one")
    parser.add_argument("--completion-tokens", type=int, default=32)
    parser.add_argument("--skip", choices=SETTINGS, nargs="*", default=[], help="settings to leave out")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--only", choices=SETTINGS, help="measure one setting in this process, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options)))
        return

    seconds, peak = {}, {}
    for setting in (setting for setting in SETTINGS if setting not in options.skip):
        run = subprocess.run([sys.executable, *sys.argv, "--only", setting], capture_output=True, text=True)
        if run.returncode == -9 and setting.startswith("trl"):
            print(f"{setting}: killed for running out of memory, so not compared", flush=True)
            continue
        if run.returncode:
            sys.exit(run.stderr)
        result = json.loads(run.stdout.splitlines()[-1])
        seconds[setting], peak[setting] = statistics.median(result["seconds"]), result["peak_bytes"]
        print(f"{setting:27} {seconds[setting]:7.2f} s a step, peak {peak[setting] / 1e9:.2f} GB", flush=True)
    peers = [setting for setting in seconds if setting.startswith("trl")]
    for ours in (setting for setting in seconds if peers and setting not in peers):
        speed, memory = min(map(seconds.get, peers)) / seconds[ours], peak[ours] / min(map(peak.get, peers))
        print(f"{ours}: {speed:.2f} times TRL {version('trl')}'s fastest setting, in {memory:.1%} of its least memory")


if __name__ == "__main__":
    main()
