"""What a budget costs when completions are far shorter than their cap: forward passes and time, on a CPU.

The model is a small random Llama with LoRA. A step has 4 prompts with 8 completions each. The cap is 16,384 tokens, and
1 token in 150 stops a completion, so real lengths are uneven and under about 900. Each run has a process of its own.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from random_models import write_random_model

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 32768}


def measure(folder, budget):
    import torch
    from peft import LoraConfig

    from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer, InputError

    options = {"max_completion_length": 16384, "generation_kwargs": {"eos_token_id": list(range(0, 32000, 150))}}
    options |= {"gradient_accumulation_steps": 4, "max_steps": 1, "logging_steps": 1}
    options |= {"save_strategy": "no", "disable_tqdm": True}
    memory_budget = None if budget == "none" else budget
    config = GRPOConfig(f"{folder}/run", model_init_kwargs={"dtype": "float32"}, memory_budget=memory_budget, **options)
    rows = [{"prompt": " ".join(str(n + at) for at in range(128))} for n in range(1, 5)]
    adapter, calls = LoraConfig(r=16, target_modules="all-linear"), Counter()
    try:
        trainer = GRPOTrainer(folder, lambda prompts, **_: list(range(len(prompts))), config, rows, peft_config=adapter)
    except InputError as refusal:
        return re.search(r"would do is (\S+iB)", str(refusal))[1]
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda *_: calls.update(["micro-batches" if torch.is_grad_enabled() else "rollout forwards"])
    )
    metrics = trainer.train().metrics
    longest = trainer.state.log_history[0]["completions/max_length"]
    return dict(calls) | {"longest": longest, "seconds": round(metrics["train_runtime"], 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs=2, metavar=("FOLDER", "BUDGET"), help="one run in this process, as JSON")
    if only := parser.parse_args().only:
        print(json.dumps(measure(*only)))
        return

    def run(budget):
        done = subprocess.run([sys.executable, __file__, "--only", folder, budget], capture_output=True, text=True)
        return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else sys.exit(done.stderr)

    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), "llama", SHAPE)
        smallest, forwards = run("1MiB"), []
        for budget in ("none", smallest):
            print(f"Budget {budget}: {(found := run(budget))}", flush=True)
            forwards.append(found["micro-batches"] + found["rollout forwards"])
    print(f"The smallest budget takes {forwards[1] / forwards[0]:.2f} times the forward passes of no budget.")


if __name__ == "__main__":
    main()
