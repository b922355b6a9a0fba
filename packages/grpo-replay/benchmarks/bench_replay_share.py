"""Generated tokens and seconds until held-out accuracy on the sums task first reaches 85%. Its plateau is about 96%.

The weights are streamed, so rollout is most of a step. The learning rate and the batch size of each run were tuned on
the seeds from 100 on.
"""

import argparse
import statistics

import sums_task

GOAL, MOST_STEPS = 0.85, 120
RUNS = {
    "plain": {"learning_rate": 3e-3},
    "plain-128": {"learning_rate": 2.5e-3, "generation_batch_size": 128},
    "two-iterations": {"learning_rate": 1.5e-3, "num_iterations": 2},
    "replay": {"learning_rate": 1.5e-3, "replay_share": 0.75},
    "replay-64": {
        "learning_rate": 2e-3,
        "replay_share": 0.875,
        "replay_max_age": 16,
        "per_device_train_batch_size": 64,
    },
    "replay-by-token": {
        "learning_rate": 1.5e-3,
        "replay_share": 0.75,
        "vllm_importance_sampling_mode": "probability_mask",
    },
    "skip": {"learning_rate": 3e-3, "skip_prompts_after": 1},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--runs", nargs="+", default=list(RUNS)[:5], choices=RUNS)
    parser.add_argument("--prompts", type=int, default=4000, help="skipping needs few enough for several epochs")
    parser.add_argument("--goal", type=float, default=GOAL)
    parser.add_argument("--resident", action="store_true", help="do not stream the weights")
    parser.add_argument("--rows", type=int, help="the most that decode at once, as when the KV cache is short")
    flags = parser.parse_args()
    shared = {"max_steps": MOST_STEPS, "per_device_train_batch_size": 32, "prompts": flags.prompts}
    shared["rollout_batch_size"] = flags.rows
    shared |= {} if flags.resident else {"weight_budget": "128KiB"}
    sums_task.train(0, **shared | {"max_steps": 1})  # This warms up.
    ends = {name: [] for name in flags.runs}
    for seed in flags.seeds:
        for name in flags.runs:  # They take turns, so that a slow spell of the machine falls on all.
            curve, log = sums_task.train(seed, score_every=2, goal=flags.goal, **shared | RUNS[name])
            ends[name].append(end := curve[-1])
            rollout = sum(entry["time/rollout"] for entry in log) / sum(entry["step_time"] for entry in log)
            print(
                f"{name}, seed {seed}: {end.accuracy:.1%} at step {end.step}, {end.generated_tokens} tokens, "
                f"{end.seconds:.1f} s, of which {rollout:.0%} rollout",
                flush=True,
            )
    for name, points in ends.items():
        steps, tokens, seconds, _ = map(statistics.fmean, zip(*points, strict=True))
        reached = sum(point.accuracy >= flags.goal for point in points)
        print(
            f"{name}: {reached} of {len(points)} got there, in {steps:.0f} steps, {tokens:.0f} tokens, {seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
