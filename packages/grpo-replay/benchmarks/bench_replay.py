"""Reward against rollouts spent, with replay off and on, where most groups have no signal.

The demo's task with an all-or-nothing reward and groups of 4: at first nearly every group is all wrong, and
at the end nearly every group is all right. Rewards are those of fresh samples, never of replayed ones.
"""

import argparse
import contextlib
import io
import statistics
import tempfile

from peft import LoraConfig

from elbowroom.grpo_replay import GRPOConfig, GRPOTrainer
from elbowroom.grpo_replay.cli.demo import MODEL
from elbowroom.grpo_replay.cli.demo_task import questions, right_word

ROLLOUTS_PER_STEP, WINDOW = 16, 10
SETTINGS = {
    "off": {"replay_buffer_size": 0},
    "replay": {"replay_buffer_size": 64},
    "replay and re-rolls": {"replay_buffer_size": 64, "max_rerolls": 1},
}


def all_or_nothing(**arguments):
    return [float(reward == 1) for reward in right_word(**arguments)]


def run(model, steps, seed, options):
    """The log of each step."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = GRPOConfig(
            folder,
            seed=seed,
            max_steps=steps,
            per_device_train_batch_size=ROLLOUTS_PER_STEP,
            num_generations=4,
            max_completion_length=6,
            learning_rate=2e-4,
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
        trainer = GRPOTrainer(model, all_or_nothing, config, questions(1000, seed), peft_config=lora)
        trainer.train()
    return trainer.state.log_history[:steps]


def mean(log, metric):
    return statistics.fmean(step[metric] for step in log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()

    ends = range(WINDOW, options.steps + 1, WINDOW)
    print(f"Mean reward of the {WINDOW * ROLLOUTS_PER_STEP} rollouts up to each count")
    heading = "".join(f"{end * ROLLOUTS_PER_STEP:6}" for end in ends)
    print(f"{'':28}{heading}   all  no signal  s a step")

    def show(label, logs):
        windows = "".join(
            f"{statistics.fmean(mean(log[end - WINDOW : end], 'reward') for log in logs):6.2f}" for end in ends
        )
        steps = [step for log in logs for step in log]
        totals = (
            f"{mean(steps, 'reward'):6.2f}{mean(steps, 'frac_reward_zero_std'):11.0%}{mean(steps, 'step_time'):10.2f}"
        )
        print(f"{label:28}{windows}{totals}", flush=True)

    for name, setting in SETTINGS.items():
        logs = []
        for seed in options.seeds:
            logs.append(run(options.model, options.steps, seed, setting))
            show(f"{name}, seed {seed}", logs[-1:])
        show(f"{name}, mean", logs)


if __name__ == "__main__":
    main()
