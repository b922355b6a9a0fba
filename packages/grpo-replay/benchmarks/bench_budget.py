"""Peak RSS and step time under `memory_budget`, beside the prediction. Each run has a process of its own. Linux only.

mixes     a dozen mixes of model, shape and budget
curve     SmolLM2-360M at bench_step's shape, over budgets and beside TRL, with a plot
large     a model of 7B shape with random weights, in 3 GiB. With --device cuda: of 32B shape in FP8, in 24 GiB
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "distilbert/distilgpt2"
TRL_SHAPE = {"prompts": 2, "prompt": 128, "count": 8, "completion": 32}
SHORT = {"prompts": 2, "prompt": 32, "count": 4, "completion": 8}
LONG = {"prompts": 1, "prompt": 512, "count": 2, "completion": 8}
WIDE = {"prompts": 4, "prompt": 16, "count": 8, "completion": 8}
MIXES = [
    *((SMALL, SHORT, budget, {}) for budget in ("850MiB", "4GiB")),
    *((SMALL, LONG, budget, {}) for budget in ("1GiB", "4GiB")),
    (SMALL, WIDE, "1.25GiB", {}),
    (SMALL, SHORT, "1.125GiB", {"fp8": True}),
    (SMALL, SHORT, "3.25GiB", {"lora": False}),
    (SMALL, SHORT, "1.25GiB", {"async_grpo": True, "beta": 0.1}),
    (MEDIUM, SHORT, "1GiB", {}),
    (GPT2, WIDE, "900MiB", {}),
    (GPT2, LONG, "2GiB", {}),
    (GPT2, SHORT, "2.5GiB", {"lora": False}),
]
CURVE = ["1.25GiB", "2GiB", "4GiB"]
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
THIRTY_TWO_B = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
THIRTY_TWO_B |= {"num_key_value_heads": 8}


def run_here(model, shape, budget, extra, steps):
    from peft import LoraConfig
    from transformers import TrainerCallback

    from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy

    words, chance, ends = ["the", "river", "ran", "past", "a", "small", "house"], random.Random(0), []
    rows = [{"prompt": "".join(f" {word}" for word in chance.choices(words, k=shape["prompt"]))} for _ in range(16)]
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if extra.pop("lora", True) else None

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            memory_budget=budget,
            per_device_train_batch_size=shape["count"],
            gradient_accumulation_steps=shape["prompts"],
            num_generations=shape["count"],
            max_completion_length=shape["completion"],
            generation_kwargs={"min_new_tokens": shape["completion"]},
            max_steps=steps,
            disable_tqdm=True,
            **{"use_cpu": True} | extra,
        )
        trainer = GRPOStrategy.get_trainer_class(async_grpo=config.async_grpo)(
            model,
            lambda prompts, **_: [float(index % shape["count"]) for index in range(len(prompts))],
            config,
            rows,
            peft_config=lora,
            callbacks=[Clock()],
        )
        trainer.train()
    seconds, plan = [end - start for start, end in pairwise(ends)][steps > 1 :], trainer._savers.plan
    peak, predicted = trainer._savers.peaks().values()  # to the very end, with the checkpoint and the plot
    found = {"seconds": sum(seconds) / len(seconds), "peak": peak, "predicted": predicted, "budget": plan.budget}
    return found | {"choices": list(vars(plan.choices).values()), "parts": plan.parts}


def run(model, shape, budget, extra, steps):
    job = json.dumps([str(model), shape, budget, extra, steps])
    done = subprocess.run([sys.executable, __file__, "--job", job], capture_output=True, text=True)
    title = f"{Path(model).name} {'/'.join(map(str, shape.values()))} {budget} {extra or ''}"
    if done.returncode:
        print(f"{title}: failed: {done.stderr[-600:]}", flush=True)
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    print(
        f"{title}: {found['seconds']:.1f} s a step, peak {found['peak'] / 2**20:.0f} MiB, which is "
        f"{found['peak'] / found['budget']:.1%} of the budget and {found['peak'] / found['predicted']:.1%} of the "
        f"prediction. Chose {found['choices']}{', and shrank' * ('ran out of memory' in done.stderr)}",
        flush=True,
    )
    return found


def write_random_model(folder, shape):
    """In bf16, a shard at a time."""
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(32000)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
    (config := LlamaConfig(vocab_size=32000, dtype="bfloat16", **shape)).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).named_parameters()}
    noise, places, shard = (torch.randn(max(map(torch.Size.numel, shapes.values())) + 999) / 100).bfloat16(), {}, {}
    for number, (name, size) in enumerate(shapes.items(), 1):
        shard[name] = noise[number : number + size.numel()].view(size) + (len(size) == 1)
        if number == len(shapes) or sum(each.nbytes for each in shard.values()) > 2**30:
            save_file(shard, folder / f"{number}.safetensors")
            places, shard = places | dict.fromkeys(shard, f"{number}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def curve(options):
    ours, theirs = [run(MEDIUM, TRL_SHAPE, budget, {}, options.steps) for budget in options.budgets or CURVE], {}
    for setting in options.peers:
        step = [sys.executable, Path(__file__).with_name("bench_step.py"), "--model", MEDIUM, "--only", setting]
        found = json.loads(subprocess.check_output([*step, "--steps", str(options.steps - 1)]).splitlines()[-1])
        theirs[setting] = found["peak_bytes"] / 2**30, sum(found["seconds"]) / len(found["seconds"])
        print("{}: {:.2f} GiB, {:.1f} s a step".format(setting, *theirs[setting]), flush=True)
    plot([(each["budget"] / 2**30, each["seconds"]) for each in ours if each], theirs, options.plot)


def plot(ours, theirs, path):
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.4, 3.4), layout="constrained")).subplots()
    axes.plot(*zip(*ours, strict=True), "o-", label="elbowroom, by its budget")
    for (setting, point), mark in zip(theirs.items(), "sD^", strict=False):
        axes.plot(*point, mark, color="C3", label=f"TRL 1.20, {setting.removeprefix('trl-').replace('-', ' ')}")
    axes.set(
        xlabel="GiB of RSS",
        ylabel="seconds a step",
        xlim=(0, None),
        ylim=(0, None),
        title="GRPO on SmolLM2-360M, two CPU cores",
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def large(options):
    on_gpu, batch = options.device == "cuda", {"prompts": 1, "prompt": 16, "count": 2, "completion": 4}
    shape = dict(THIRTY_TWO_B if on_gpu else SEVEN_B)
    shape |= {"num_hidden_layers": options.layers} if options.layers else {}
    shape |= {"hidden_size": options.width, "intermediate_size": options.width} if options.width else {}
    (budget,) = options.budgets or ["24GiB" if on_gpu else "3GiB"]
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        write_random_model(Path(folder), shape)
        return run(folder, batch, budget, {"fp8": True, "use_cpu": False} if on_gpu else {}, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["mixes", "curve", "large"], default="mixes")
    parser.add_argument("--only", type=int, nargs="+", default=range(len(MIXES)), help="of the mixes")
    parser.add_argument("--steps", type=int, default=2, help="of which the first is not timed")
    parser.add_argument("--budgets", nargs="+", help="for curve and large")
    parser.add_argument("--layers", type=int, help="fewer, for the large model")
    parser.add_argument("--width", type=int, help="less, for the large model")
    parser.add_argument("--peers", nargs="*", default=["trl-2-batches", "trl-2-batches-checkpointing"])
    parser.add_argument("--plot", default="budget.png")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        print(json.dumps(run_here(*json.loads(options.job))))
    elif options.what == "mixes":
        for index in options.only:
            run(*MIXES[index], options.steps)
    elif options.what == "curve":
        curve(options)
    elif large(options) is None:
        sys.exit(1)


if __name__ == "__main__":
    main()
