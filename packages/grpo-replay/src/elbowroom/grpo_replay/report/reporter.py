"""Gathering a run's figures, and passing them to the terminal, the files and the trackers."""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..config import GRPOConfig
from ..data.prompts import excerpt
from ..experience import Experience
from ..types import Metrics
from .averages import Averages
from .files import COMPLETIONS, EVAL_METRICS, METRICS, RunFiles
from .rollout_metrics import RolloutMetrics, with_finished_length
from .trackers import Table, open_trackers, tracker_scalars

_PRINTED_METRICS = ("reward", "reward_std", "loss", "kl", "entropy", "grad_norm", "completions/mean_length")
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix} [{elapsed}, {remaining} left]"


def say(text: str) -> None:
    """Print above the progress bar. A model may write characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)


class Reporter:
    """Lives for one run. `state` is the trainer's. Every rank keeps the figures, and only the first shows them."""

    def __init__(self, config: GRPOConfig, state: Any, progress: Mapping[str, Any] | None = None) -> None:
        self._config, self._state = config, state
        is_first = state.is_world_process_zero
        self._last_line: Metrics = progress["last_line"] if progress else {}
        self._files = RunFiles(Path(str(config.output_dir)), self._last_line) if is_first else None
        self._trackers = open_trackers(config) if is_first else []
        is_hidden = bool(config.disable_tqdm) or not is_first
        self._bar = tqdm(total=state.max_steps, initial=state.global_step, disable=is_hidden, bar_format=_BAR)
        self._step_rollouts, self._step_replay = RolloutMetrics(), Averages()
        self._since_log = Averages(*progress["since_log"] if progress else ())
        self._rollout_metrics: Metrics = progress["rollout"] if progress else {}
        self._rollout_shares: Metrics = progress.get("rollout_shares", {}) if progress else {}
        self._latest: Experience | None = None
        self._learning_rate = math.nan
        self._has_logged_rewards = False

    def progress(self) -> dict[str, Any]:
        """For a checkpoint."""
        rollout = {"rollout": self._rollout_metrics, "rollout_shares": self._rollout_shares}
        return rollout | {"since_log": self._since_log.progress(), "last_line": self._last_line}

    def add_rollout(self, experience: Experience, replay_metrics: Metrics) -> None:
        self._state.num_input_tokens_seen += experience.tokens
        self._step_rollouts.add(experience)
        self._step_replay.add(replay_metrics)
        self._latest = experience

    def add_step(self, update_metrics: Metrics) -> None:
        # A step that sampled nothing new trained on the last rollouts, so it reports those.
        if self._step_rollouts:
            self._rollout_metrics = self._step_rollouts.take() | self._step_replay.take()
            self._rollout_shares, self._step_rollouts = self._step_rollouts.shares(), RolloutMetrics()
        metrics = self._rollout_metrics | update_metrics
        self._learning_rate = metrics["learning_rate"]
        self._since_log.add(metrics, weights=self._rollout_shares)
        position = {"step": self._state.global_step, "epoch": self._state.epoch}
        line = position | metrics | self._latest_values()
        if self._files is not None:
            self._files.append(METRICS, [line])
        self._last_line = line  # A resumed run knows its own file by this, so it has to be there.
        self._bar.set_postfix_str(f"reward {metrics['reward']:.3f}", refresh=False)
        self._bar.update()

    def take_averages(self) -> Metrics:
        """The means since the last call, or nothing if there has been no step."""
        means = self._since_log.take()
        return means and with_finished_length(means) | self._latest_values()

    def log(self, logs: Mapping[str, Any]) -> None:
        if self._files is None:
            return
        step = self._state.global_step
        completions = self._completions() if "reward" in logs else []
        self._has_logged_rewards |= "reward" in logs
        stored = completions if self._config.log_completions else []
        if any(name.startswith("eval_") for name in logs):
            self._files.append(EVAL_METRICS, [logs])
        if stored:
            self._files.append(COMPLETIONS, stored)
        for tracker in self._trackers:
            tracker.log(step, tracker_scalars(logs), stored)

        shown = [
            f"{name} {value:.3g}"
            for metric in _PRINTED_METRICS
            for name in (metric, f"eval_{metric}")
            if (value := logs.get(name)) is not None
        ]
        if shown:
            say("\n".join([f"step {step}: {', '.join(shown)}", *self._sample_lines(completions)]))

    def close(self) -> None:
        if self._files is None:
            return
        if not self._has_logged_rewards and (lines := self._sample_lines(self._completions())):
            say("\n".join(lines))  # the run was shorter than `logging_steps`
        self._bar.close()
        with ExitStack() as closing:  # One that fails does not keep the others from closing.
            closing.callback(self._files.plot_reward)
            for tracker in self._trackers:
                closing.callback(tracker.close)

    def _latest_values(self) -> Metrics:
        return {"learning_rate": self._learning_rate, "num_tokens": self._state.num_input_tokens_seen}

    def _completions(self) -> Table:
        if self._latest is None or self._config.log_completions is False:
            return []
        pairs = [(group.prompt, c) for group in self._latest.groups for c in group.completions]
        columns = self._latest.rewards.by_function | self._latest.rewards.extras
        return [
            {name: values[index] if index < len(values) else None for name, values in columns.items()}
            | {"step": self._state.global_step, "prompt": prompt.row["prompt"], "completion": text}
            | {"reward": completion.reward, "advantage": completion.advantage}
            for index, ((prompt, completion), text) in enumerate(zip(pairs, self._latest.texts, strict=True))
        ]

    def _sample_lines(self, rows: Table) -> list[str]:
        if rows and not self._config.log_completions:
            group = sorted(rows[: self._config.num_generations], key=lambda row: -row["advantage"])
            rows = [group[0], group[-1]]
        lines, prompt = [], None
        for row in rows[: self._config.num_completions_to_print]:
            if row["prompt"] != prompt:
                prompt = row["prompt"]
                lines.append(f"  {excerpt(prompt)}")
            reward = "none" if row["reward"] is None else f"{row['reward']:.2f}"
            lines.append(f"    {reward:>6}  {excerpt(row['completion'])}")
        return lines
