"""Held-out accuracy of the plain trainer, and of async in 1.25 times its steps. Every batch is as stale as allowed.

The settings were tuned on the seeds from 100 on, and the demo's on 2, 10, 13 and those from 100 on.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from unittest import mock

import sums_task
from elbowroom.grpo_replay.cli.demo import demo_trainer, held_out_accuracy
from elbowroom.grpo_replay.rollout.source import AsyncGroupSource, GroupSource

STEPS = {"sums": 40, "demo": 60}
MODE = "vllm_importance_sampling_mode"
CORRECTIONS = {
    "probability_mask": {MODE: "probability_mask"},
    "sequence_mask": {MODE: "sequence_mask"},
    "token_mask": {
        MODE: "token_mask",
        "vllm_importance_sampling_clip_min": 0.5,
        "vllm_importance_sampling_clip_max": 5,
    },
    "token_truncate": {MODE: "token_truncate"},
    "none": {"vllm_importance_sampling_correction": False},
}


@contextlib.contextmanager
def fully_stale(staleness):
    """Finish each rollout as soon as it is asked for. Otherwise a slow one would start late, from newer weights."""

    def finished(submit):
        def now(source, sample):
            share = submit(source, sample)()
            return lambda: share

        return now

    def lagged(source, *arguments):
        start(source, *arguments)
        source._prefetch_depth = staleness

    start = GroupSource.__init__
    with (
        mock.patch.object(AsyncGroupSource, "_submit", finished(AsyncGroupSource._submit)),
        mock.patch.object(GroupSource, "_submit", finished(GroupSource._submit)),
        mock.patch.object(GroupSource, "__init__", lagged),
    ):
        yield


def run(task, seed, **options):
    """The held-out accuracy, and each step's log."""
    if task == "sums":
        curve, log = sums_task.train(seed, learning_rate=4e-3, lr_scheduler_type="linear", **options)
        return curve[-1].accuracy, log
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer, held_out = demo_trainer(folder, seed, logging_steps=1, disable_tqdm=True, **options)
        trainer.train()
        return held_out_accuracy(trainer, held_out, "after"), [e for e in trainer.state.log_history if "reward" in e]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="sums", choices=STEPS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 2, 4], help="0 is the plain trainer")
    parser.add_argument("--corrections", nargs="+", default=["probability_mask"], choices=CORRECTIONS)
    parser.add_argument("--steps", type=int, help="for every run")
    parser.add_argument("--no-thread", action="store_true", help="give the lagged samples to the plain trainer")
    flags = parser.parse_args()
    for staleness in flags.staleness:
        for correction in flags.corrections if staleness else ["none"]:
            steps, accuracies = flags.steps or int(STEPS[flags.task] * (1.25 if staleness else 1)), []
            options = {"async_grpo": bool(staleness) and not flags.no_thread, "max_staleness": staleness}
            label = f"staleness {staleness}, {correction}" if staleness else "plain"
            for seed in flags.seeds:
                with fully_stale(staleness):
                    accuracy, log = run(flags.task, seed, max_steps=steps, **options | CORRECTIONS[correction])
                accuracies.append(accuracy)
                rewards = (statistics.fmean(e["reward"] for e in log[at : at + 6]) for at in range(0, len(log), 6))
                masked = statistics.fmean(entry.get("sampling/masked_token_share", 0) for entry in log)
                shown = " ".join(f"{reward:.2f}" for reward in rewards)
                print(f"{label}, seed {seed}: {accuracy:.1%}, masked {masked:.1%}, reward {shown}", flush=True)
            print(f"{label}: a mean of {statistics.fmean(accuracies):.1%} after {steps} steps", flush=True)


if __name__ == "__main__":
    main()
