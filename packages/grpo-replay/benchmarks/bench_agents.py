"""Step time and peak memory of rollouts with a slow tool, beside TRL, each trainer in a process of its own.

SmolLM2-135M-Instruct in fp32, LoRA rank 16 on all linear layers. A step is 2 prompts of 128 tokens, with 8 rollouts
each. A rollout has 4 turns of 32 tokens, and the first three end in a call to a tool that sleeps a seeded 0 to 1 s.
The tool is plain in one workload and async in the other. Both trainers get the same script but for the import.

The model runs for every token, and a script then replaces the token that was chosen. So both trainers make the same
calls and train on the same tokens, which is checked.
"""

import argparse
import asyncio
import hashlib
import itertools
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
from unittest.mock import patch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, PROMPT_TOKENS, TURNS, TURN_TOKENS = 2, 128, 4, 32
WORDS = ["the", "river", "ran", "past", "a", "small", "house", "where", "people", "kept", "old", "books"]
WORKLOADS = ("plain", "async")
# The module, the batches that a step is cut into, and other options. The ratios use TRL's best of these.
SETTINGS = {
    "elbowroom": ("elbowroom.grpo_replay", 2, {}),
    "trl-1-batch": ("trl", 1, {"gradient_checkpointing": False}),
    "trl-2-batches": ("trl", 2, {"gradient_checkpointing": False}),
    "trl-2-batches-checkpointing": ("trl", 2, {"gradient_checkpointing": True}),
}
# SmolLM2's own template does not show tools.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


def make_tool(workload, longest_sleep):
    def plain_tool(key: int):
        time.sleep(random.Random(key).uniform(0, longest_sleep))
        return "found"

    async def async_tool(key: int):
        await asyncio.sleep(random.Random(key).uniform(0, longest_sleep))
        return "found"

    tool = async_tool if workload == "async" else plain_tool
    tool.__name__, tool.__doc__ = "search", "Search for a key.\n\nArgs:\n    key: The key."
    return tool


def make_script(tokenizer, tool, prompts, generations):
    """Return some chats, and the tokens of each rollout's turns, by its prompt's tokens and its number in the group."""
    rng = random.Random(0)

    def words(count):
        return "".join(f" {word}" for word in rng.choices(WORDS, k=count))

    def tokens_of(chat):
        return tuple(tokenizer.apply_chat_template(chat, tools=[tool], add_generation_prompt=True, return_dict=False))

    def turn(has_call):
        call = json.dumps({"name": tool.__name__, "arguments": {"key": rng.randrange(100, 1000)}})
        ending = [*tokenizer.encode(f"<tool_call>{call}</tool_call>" if has_call else "."), tokenizer.eos_token_id]
        token_ids = tokenizer.encode(words(TURN_TOKENS - len(ending))) + ending
        assert len(token_ids) == TURN_TOKENS
        return token_ids

    room = PROMPT_TOKENS - len(tokens_of([{"role": "user", "content": "Find"}]))
    chats = [[{"role": "user", "content": "Find" + words(room)}] for _ in range(prompts)]
    assert all(len(tokens_of(chat)) == PROMPT_TOKENS for chat in chats)
    return chats, {
        (tokens_of(chat), number): [turn(has_call=index < TURNS - 1) for index in range(TURNS)]
        for chat in chats
        for number in range(generations)
    }


def script_elbowroom(script):
    """Return a patch that replaces each sampled token as the engine records it."""
    from elbowroom.grpo_replay.inference.requests import StopRule

    record = StopRule.record

    def scripted(rule, request, draws):
        ((_, logp, entropy),) = draws
        turns = script[request.prompt, int(request.seed.rpartition("/")[2])]
        turn, place = divmod(len(request.token_ids) - len(request.appended), TURN_TOKENS)
        return record(rule, request, [(turns[turn][place], logp, entropy)])

    return patch.object(StopRule, "record", scripted)


def script_trl(script, model, generations):
    """Return a patch that gives `generate` a logits processor. TRL calls it once a turn, with all rollouts in order."""
    generate, turns = model.generate, itertools.cycle(range(TURNS))

    def scripted(input_ids, **options):
        turn, prompts = next(turns), input_ids[:, :PROMPT_TOKENS].tolist()
        planned = input_ids.new_tensor([script[tuple(ids), n % generations][turn] for n, ids in enumerate(prompts)])

        def choose(so_far, scores):
            place = so_far.shape[1] - input_ids.shape[1]
            return scores.fill_(-float("inf")).scatter_(1, planned[:, place, None], 0.0)

        return generate(input_ids=input_ids, logits_processor=[choose], **options)

    return patch.object(model, "generate", scripted)


def measure(setting, workload, options):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback

    module_name, batches, extra = SETTINGS[setting]
    library = import_module(module_name)
    if hasattr(library.GRPOConfig, "activation_checkpointing"):  # This is its name from transformers 5.27 on.
        extra = {name.replace("gradient", "activation"): value for name, value in extra.items()}
    times, rows = [], PROMPTS * options.generations  # Each step notes its start, its rollout's end, and its end.
    digest = hashlib.sha256()

    def note(*_, **__):
        times.append(time.perf_counter())

    class Clock(TrainerCallback):
        on_step_begin = on_step_end = note

    def distinct_rewards(completions, completion_ids, **_):
        note()
        results = [[m["content"] for m in completion if m["role"] == "tool"] for completion in completions]
        assert results == [["found"] * (TURNS - 1)] * rows
        digest.update(json.dumps(completion_ids).encode())
        return [float(index % options.generations) for index in range(rows)]

    steps = options.steps + 1  # The first warms up.
    tokenizer = AutoTokenizer.from_pretrained(options.model, chat_template=CHAT_TEMPLATE)
    tokenizer.response_template = RESPONSE_TEMPLATE
    tool = make_tool(workload, options.longest_sleep)
    chats, script = make_script(tokenizer, tool, PROMPTS * steps, options.generations)
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=rows // batches,
            gradient_accumulation_steps=batches,
            num_generations=options.generations,
            max_completion_length=256,
            shuffle_dataset=False,
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            **extra,
        )
        trainer = library.GRPOTrainer(
            options.model,
            distinct_rewards,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": chats}),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Clock()],
            tools=[tool],
        )
        is_trl = module_name == "trl"
        with script_trl(script, trainer.model, options.generations) if is_trl else script_elbowroom(script):
            trainer.train()

    return {
        "seconds": [end - start for start, end in zip(times[3::3], times[5::3], strict=True)],
        "rollout": [end - start for start, end in zip(times[3::3], times[4::3], strict=True)],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
        "tokens": digest.hexdigest(),
        "hardware": f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, "
        f"{torch.get_num_threads()} threads",
    }


def compare(workload, options):
    """Measure each setting on one workload, and print its figures and the ratios."""
    seconds, rollout, peak, tokens = {}, {}, {}, {}
    for setting, (module_name, _, _) in SETTINGS.items():
        if setting in options.skip or find_spec(module_name) is None:
            print(f"{setting}: skipped or not installed, so not compared")
            continue
        command = [sys.executable, *sys.argv, "--only", setting, "--workloads", workload]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            if run.returncode == -9 and module_name == "trl":
                print(f"{setting}: killed for running out of memory, so not compared")
                continue
            sys.exit(run.stderr)
        result = json.loads(run.stdout.splitlines()[-1])
        seconds[setting], rollout[setting] = statistics.median(result["seconds"]), statistics.median(result["rollout"])
        peak[setting], tokens[setting] = result["peak_bytes"], result["tokens"]
        each = ", ".join(f"{value:.2f}" for value in result["seconds"])
        figures = f"rollout {rollout[setting]:.2f} s, peak {peak[setting] / 1e9:.2f} GB"
        print(f"{setting:27} {seconds[setting]:6.2f} s a step ({each}), {figures}; {result['hardware']}", flush=True)
        assert len(set(tokens.values())) == 1, f"The trainers' completions have different tokens: {tokens}"

    peers = [setting for setting in seconds if setting != "elbowroom"]
    if peers and "elbowroom" in seconds:
        speed = min(seconds[peer] for peer in peers) / seconds["elbowroom"]
        memory = peak["elbowroom"] / min(peak[peer] for peer in peers)
        print(f"{speed:.2f} times TRL {version('trl')}'s fastest setting, on the same tokens")
        print(f"{min(rollout[peer] for peer in peers) / rollout['elbowroom']:.2f} times its fastest rollout")
        print(f"{memory:.1%} of the memory of its leanest one")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--generations", type=int, default=8, help="rollouts of each prompt")
    parser.add_argument("--longest-sleep", type=float, default=1.0, help="the most seconds that a call takes")
    parser.add_argument("--workloads", choices=WORKLOADS, nargs="+", default=WORKLOADS, help="the kinds of tool")
    parser.add_argument("--skip", choices=SETTINGS, nargs="*", default=[], help="settings to leave out")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=SETTINGS, help="measure one setting in this process, and print JSON")
    options = parser.parse_args()
    for workload in options.workloads:
        if options.only:
            print(json.dumps(measure(options.only, workload, options)))
        else:
            print(f"With the {workload} tool:", flush=True)
            compare(workload, options)
    if not options.only:
        print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft")))


if __name__ == "__main__":
    main()
