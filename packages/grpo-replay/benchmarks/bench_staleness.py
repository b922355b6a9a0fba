"""Held-out accuracy on the demo's task: the plain trainer in the demo's steps, and async in 1.25 times as many."""

import argparse
import contextlib
import io
import statistics
import tempfile

from elbowroom.grpo_replay.cli.demo import demo_trainer, held_out_accuracy

RUNS = {"plain": {"max_steps": 30}, "async": {"max_steps": 37, "async_grpo": True, "max_staleness": 2}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=RUNS)
    parser.add_argument("--mode", default="sequence_mask", help="vllm_importance_sampling_mode, or none")
    options = parser.parse_args()
    for name in options.runs:
        accuracies = []
        for seed in options.seeds:
            settings = RUNS[name] | {
                "logging_steps": 1,
                "disable_tqdm": True,
            }
            if options.mode == "none":
                settings["vllm_importance_sampling_correction"] = False
            else:
                settings["vllm_importance_sampling_mode"] = options.mode
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
                trainer, held_out = demo_trainer(folder, seed, **settings)
                trainer.train()
                accuracies.append(held_out_accuracy(trainer, held_out, "after"))
            steps = [entry for entry in trainer.state.log_history if "reward" in entry]
            staleness = statistics.fmean(entry.get("async/staleness", 0) for entry in steps)
            rewards = [
                f"{statistics.fmean(e['reward'] for e in steps[at : at + 5]):.2f}" for at in range(0, len(steps), 5)
            ]
            print(
                f"{name}, seed {seed}: {accuracies[-1]:.0%}, mean staleness {staleness:.2f}, reward",
                *rewards,
                flush=True,
            )
        print(f"{name}: {statistics.fmean(accuracies):.0%} after {RUNS[name]['max_steps']} steps")
    print("Target: async's accuracy is at least the plain trainer's")


if __name__ == "__main__":
    main()
