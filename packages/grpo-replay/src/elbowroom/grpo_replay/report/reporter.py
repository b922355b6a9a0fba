"""Collecting a run's metrics, and passing them to the terminal, the files and the trackers."""

import json
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..config.settings import ReportSettings
from ..data.rows import excerpt
from ..rollout.collector import GenerationBatch
from ..types import Messages, Metrics
from .averages import Averages
from .diagnosis import Diagnosis
from .files import COMPLETIONS, EVAL_METRICS, METRICS, SAMPLES, RunFiles
from .page import RunDescription, write_page
from .rollout_metrics import RolloutMetrics, with_finished_length
from .samples import sample_records
from .trackers import Table, Trackers

logger = logging.getLogger(__name__)

_PRINTED_METRICS = ("reward", "reward_std", "loss", "kl", "entropy", "grad_norm", "completions/mean_length")
_SAMPLED_STEPS, _TRAINING_GROUPS, _EVAL_GROUPS = 100, 4, 8  # The report has this many steps, with this many groups.
_PAGE_SECONDS = 60  # During a run, the report is written at most this often.
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt}{postfix} [{elapsed}, {remaining} left]"


def print_above_bar(text: str) -> None:
    """Print above the progress bar, escaping any characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)


class Reporter:
    """The reports of one run. Every rank keeps the metrics, and only rank 0 shows them. `state` is the trainer's."""

    def __init__(self, settings: ReportSettings, state: Any) -> None:
        self._settings, self._state = settings, state
        self._files: RunFiles | None = None
        self._step_rollouts, self._step_replay, self._since_log = RolloutMetrics(), Averages(), Averages()
        self._rollout_metrics: Metrics = {}
        self._rollout_shares: Metrics = {}
        self._last_line: Metrics = {}
        self._latest: GenerationBatch | None = None
        self._learning_rate = math.nan
        self._has_logged_rewards = False
        self._diagnosis, self._eval_groups, self._page_time = Diagnosis(), Counter[tuple[str, int]](), time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        rollout = {"rollout": self._rollout_metrics, "rollout_shares": self._rollout_shares}
        return rollout | self._since_log.state_dict() | {"last_line": self._last_line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rollout_metrics, self._rollout_shares = state["rollout"], state.get("rollout_shares", {})
        self._last_line = state["last_line"]
        self._since_log.load_state_dict(state)

    def open(self, trackers: Trackers, describe: Callable[[], RunDescription]) -> None:
        """On rank 0, take over the files in `output_dir` and show the progress bar. Load any state first."""
        self._files, self._trackers = RunFiles(Path(self._settings.output_dir), self._last_line), trackers
        self._describe, self._sampled_at = describe, -math.inf
        total, done = self._state.max_steps, self._state.global_step
        self._bar = tqdm(total=total, initial=done, disable=bool(self._settings.disable_tqdm), bar_format=_BAR)

    def add_rollout(self, batch: GenerationBatch | None, replay_metrics: Metrics) -> None:
        """Record a generation batch, if one was sampled, and replay's metrics for the current step."""
        self._step_replay.add(replay_metrics)
        if batch is None:
            return
        lengths = (len((c.prompt or g.prompt).token_ids) + c.length for g in batch.groups for c in g.completions)
        self._state.num_input_tokens_seen += sum(lengths)
        self._step_rollouts.add(batch)
        self._latest = batch

    def add_eval_batch(self, name: str, batch: GenerationBatch) -> None:
        """Keep the first groups of each evaluation as samples. `name` is its data set's."""
        key = name, self._state.global_step
        self._add_samples(name, batch, max(_EVAL_GROUPS - self._eval_groups[key], 0))
        self._eval_groups[key] += len(batch.groups)

    def add_step(self, update_metrics: Metrics) -> None:
        """Finish a step: add its metrics to the averages, write its line and advance the progress bar."""
        # A step that sampled nothing new trained on the last rollouts, so it reports those.
        if has_sampled := bool(self._step_rollouts):
            self._rollout_metrics = self._step_rollouts.take()
            self._rollout_shares, self._step_rollouts = self._step_rollouts.shares(), RolloutMetrics()
        self._rollout_metrics = self._rollout_metrics | self._step_replay.take()
        metrics = self._rollout_metrics | update_metrics
        self._learning_rate = metrics["learning_rate"]
        self._since_log.add(metrics, weights=self._rollout_shares)
        position = {"step": self._state.global_step, "epoch": self._state.epoch}
        line = position | metrics | self._latest_values()
        if self._files is not None:
            self._files.append(METRICS, [line])
            self._bar.set_postfix_str(f"reward {metrics['reward']:.3f}", refresh=False)
            self._bar.update()
        self._last_line = line  # A resumed run recognizes its file by this line, so it is written first.
        if self._files is not None and has_sampled:
            self._report_rollouts(metrics)

    def take_averages(self) -> Metrics:
        """Return the mean metrics since the last call, or an empty dict if there has been no step."""
        means = self._since_log.take()
        return means and with_finished_length(means) | self._latest_values()

    def log(self, logs: Mapping[str, Any]) -> None:
        """On rank 0, send `logs` and the latest completions to the files, the trackers and the terminal."""
        if self._files is None:
            return
        step = self._state.global_step
        completions = self._completions() if "reward" in logs else []
        self._has_logged_rewards |= "reward" in logs
        stored = completions if self._settings.log_completions else []
        if any(name.startswith("eval_") for name in logs):
            self._files.append(EVAL_METRICS, [logs])
        if stored:
            self._files.append(COMPLETIONS, stored)
        if self._settings.log_unique_prompts and self._settings.log_completions:
            completions = stored = list({str(row["prompt"]): row for row in stored}.values())
        self._trackers.log(logs, stored)

        shown = [
            f"{name} {value:.3g}"
            for metric in _PRINTED_METRICS
            for name in (metric, f"eval_{metric}")
            if (value := logs.get(name)) is not None
        ]
        if shown:
            print_above_bar("\n".join([f"step {step}: {', '.join(shown)}", *self._sample_lines(completions)]))

    def close(self) -> None:
        """On rank 0, close the progress bar and the trackers, plot the reward, and write the report."""
        if self._files is None:
            return
        if not self._has_logged_rewards and (lines := self._sample_lines(self._completions())):
            print_above_bar("\n".join(lines))  # The run was shorter than `logging_steps`.
        self._bar.close()
        try:
            self._trackers.close()
        finally:
            self._write_page()
            self._files.plot_reward()

    def _report_rollouts(self, metrics: Metrics) -> None:
        """After a step that sampled, say if the run cannot be learning, keep samples, and update the report."""
        for finding in self._diagnosis.add_step(metrics):
            logger.warning(finding)
        step, steps = self._state.global_step, self._state.max_steps
        if self._latest and (step == steps or step - self._sampled_at >= steps / _SAMPLED_STEPS):
            self._add_samples("training", self._latest, _TRAINING_GROUPS)
            self._sampled_at = step
        if time.monotonic() - self._page_time > _PAGE_SECONDS:
            self._write_page()

    def _add_samples(self, split: str, batch: GenerationBatch, count: int) -> None:
        if self._files is not None:
            place = {"step": self._state.global_step, "split": split}
            self._files.append(SAMPLES, (place | record for record in sample_records(batch, count)))

    def _write_page(self) -> None:
        """Write report.html. The run goes on without it, as when a viewer holds the file on Windows."""
        try:
            if self._files is not None and self._files.has_written:
                findings = self._diagnosis.findings.values()
                write_page(Path(self._settings.output_dir), self._describe(), self._state.global_step, findings)
        except (OSError, ValueError) as error:
            logger.warning("report.html could not be written: %s", error)
        self._page_time = time.monotonic()

    def _latest_values(self) -> Metrics:
        return {"learning_rate": self._learning_rate, "num_tokens": self._state.num_input_tokens_seen}

    def _completions(self) -> Table:
        """Return a table row for each completion of the latest generation batch."""
        if self._latest is None or self._settings.log_completions is False:
            return []
        pairs = [(c.prompt or group.prompt, c) for group in self._latest.groups for c in group.completions]
        columns = self._latest.rewards.by_function | self._latest.rewards.extras
        return [
            {name: values[index] if index < len(values) else None for name, values in columns.items()}
            | {"step": self._state.global_step, "prompt": prompt.row["prompt"], "completion": text}
            | {"reward": completion.reward, "advantage": completion.advantage}
            for index, ((prompt, completion), text) in enumerate(zip(pairs, self._latest.texts, strict=True))
        ]

    def _sample_lines(self, rows: Table) -> list[str]:
        """Format completions for the terminal. Without `log_completions`, show one group's best and worst."""
        if rows and self._latest and not self._settings.log_completions:
            group = sorted(rows[: len(self._latest.groups[0].completions)], key=lambda row: -row["advantage"])
            rows = [group[0], group[-1]]
        lines, prompt = [], None
        for row in rows[: self._settings.num_completions_to_print]:
            if row["prompt"] != prompt:
                prompt = row["prompt"]
                lines.append(f"  {excerpt(prompt)}")
            reward = "none" if row["reward"] is None else f"{row['reward']:.2f}"
            first, *others = _completion_lines(row["completion"])
            lines += [f"    {reward:>6}  {first}", *(f"{'':12}{line}" for line in others)]
        return lines


def _completion_lines(completion: str | Messages) -> list[str]:
    """Return a plain answer on one line, or a line for each message and each call of a conversation with tools."""
    if isinstance(completion, str) or not any(message.get("tool_calls") for message in completion):
        return [excerpt(completion)]
    lines = []
    for message in completion:
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        if message.get("content") or not calls:
            lines.append(f"{'tool' if message['role'] == 'tool' else 'assistant'}: {excerpt([message])}")
        for call in calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False, default=str)
            lines.append("call: " + excerpt(f"{call['name']} {arguments}"))
    return lines
