"""Memory, threads and open files over a long async run of a tiny model, with replay, workers and checkpoints."""

import argparse
import tempfile

import psutil
from peft import LoraConfig
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback

from elbowroom.grpo_replay import AsyncGRPOTrainer, GRPOConfig


class Watch(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        process = psutil.Process()
        if "reward" in logs:
            used = process.memory_info().rss >> 20, process.num_threads(), process.num_fds()
            print("after {} steps: {} MiB, {} threads, {} files".format(state.global_step, *used), flush=True)


def reward(completion_ids, prompts, **_):
    return [len(prompt) % 2 * ids[0] / 49152 for ids, prompt in zip(completion_ids, prompts, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps, tokenizer = parser.parse_args().steps, AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))
    options = {
        "max_steps": steps,
        "logging_steps": 0.2,
        "save_steps": 0.05,
        "save_total_limit": 2,
        "disable_tqdm": True,
    }
    options |= {"num_generations": 4, "max_completion_length": 3, "replay_buffer_size": 16, "max_rerolls": 1}
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(folder, reward_num_workers=2, log_completions=False, **options)
        rows, lora = [{"prompt": f"{n} + 1 ="} for n in range(20)], LoraConfig(r=2, target_modules="all-linear")
        AsyncGRPOTrainer(
            model, reward, config, rows, processing_class=tokenizer, peft_config=lora, callbacks=[Watch()]
        ).train()


if __name__ == "__main__":
    main()
