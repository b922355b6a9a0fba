"""Where the time of a step goes."""

import time

from ..rollout.collector import GenerationBatch
from ..types import Metrics, completions_of


class StepTimes:
    """Times one step from now on. With async rollouts, its parts overlap, and add up to more than the step."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._waited = self._rollout = self._rewards = 0.0
        self._tokens = 0

    def add_rollout(self, batch: GenerationBatch, asked_at: float) -> None:
        """Count a generation batch that the loop has waited for since `asked_at`."""
        self._waited += time.perf_counter() - asked_at
        self._rollout += batch.rollout_seconds
        self._rewards += batch.reward_seconds
        self._tokens += sum(completion.length for completion in completions_of(batch.groups))

    def metrics(self) -> Metrics:
        """Return the seconds of the step and of its parts. A step that sampled has the tokens a second too."""
        step = time.perf_counter() - self._started
        speed = {"time/tokens_per_second": self._tokens / self._rollout} if self._rollout else {}
        parts = {"time/rollout": self._rollout, "time/rewards": self._rewards, "time/update": step - self._waited}
        return {"step_time": step} | parts | speed
