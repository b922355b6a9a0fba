"""A step's time when rollouts and rewards take a set time elsewhere, half each, for the plain and the async trainer.

The update is real: LoRA on a few layers of SmolLM2-135M's shape.
"""

import argparse
import statistics
import tempfile
import time

import torch
from peft import LoraConfig
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from elbowroom.grpo_replay import GRPOConfig, GRPOStrategy

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


class Elsewhere:
    """Stands for a server: it answers with fixed completions, and leaves the cores to the trainer."""

    def __init__(self, engine, seconds):
        # Made here: computing on the producer's thread would start a second OpenMP team, which slows the first.
        self._seconds, self._answer = seconds, engine.generate([[1] * 8] * 2, 8, 0)
        self.interrupt, self.close = engine.interrupt, engine.close

    def run(self, *_):
        time.sleep(self._seconds)
        return self._answer


def step_seconds(options, tokenizer, is_async, latency):
    """The mean step, and the mean update within it."""

    def reward(completion_ids, **_):
        time.sleep(latency / 2)
        return [float(index % 3) for index in range(len(completion_ids))]

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=options.layers, **SHAPE))
    settings = {"max_steps": options.steps + 3, "per_device_train_batch_size": 16, "max_completion_length": 16}
    settings |= {"save_strategy": "no", "logging_steps": 1, "log_completions": False, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOStrategy.get_trainer_class(async_grpo=is_async)(
            model,
            reward,
            GRPOConfig(folder, **settings),
            [{"prompt": "Count on from one, two, three"}] * 64,
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear"),
        )
        trainer._collector.runner.engine = Elsewhere(trainer._collector.runner.engine, latency / 2)
        updates, accumulate, step = [], trainer._learner.accumulate, trainer._learner.optimizer.step
        trainer._learner.accumulate = lambda *given: updates.append(-time.perf_counter()) or accumulate(*given)
        trainer._learner.optimizer.step = lambda notify: (
            step(notify),
            updates.append(updates.pop() + time.perf_counter()),
        )[0]
        trainer.train()
    times = [entry["step_time"] for entry in trainer.state.log_history if "step_time" in entry]
    return statistics.fmean(times[3:]), statistics.fmean(updates[3:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    _, update = step_seconds(options, tokenizer, False, 0)
    lines = []
    for ratio in (1 / 3, 1, 3):
        rollout = ratio * update
        (plain, plain_update), (overlapped, own_update) = (
            step_seconds(options, tokenizer, way, rollout) for way in (False, True)
        )
        slower = max(rollout, plain_update)
        lines.append(
            f"rollout {rollout:.2f} s, update {plain_update:.2f} s: plain {plain:.2f} s ({plain / slower:.2f}), "
            f"async {overlapped:.2f} s ({overlapped / slower:.2f}), whose update took {own_update:.2f} s"
        )
    print(*lines, "Target: async within 1.10 times the slower", sep="\n")


if __name__ == "__main__":
    main()
