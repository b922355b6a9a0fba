"""Noticing from its metrics that a run cannot be learning."""

import math
from collections import deque
from collections.abc import Iterator
from statistics import fmean

from ..types import Metrics

_LONG, _SHORT = 20, 10  # A finding must hold for this many steps that sampled.
_NEARLY_ALL = 0.95
_MANY_MASKED, _LOW_WEIGHT = 0.2, 0.3
_OFF_POLICY_ADVICE = (
    "So much of what was generated teaches nothing. Lower `learning_rate`, `max_staleness` or `replay_max_age`. If "
    "`vllm_importance_sampling_mode` is one of the sequence modes, try 'probability_mask'."
)
_COLLAPSED = 0.02  # At this entropy in nats, the likeliest token has about 99.8% of the probability.


class Diagnosis:
    """Watches the steps that sampled, and reports each finding once.

    Attributes:
        findings: The messages so far, by a name for each.
    """

    def __init__(self) -> None:
        self._steps: deque[Metrics] = deque(maxlen=_LONG)
        self.findings: dict[str, str] = {}

    def add_step(self, metrics: Metrics) -> list[str]:
        """Take the metrics of a step with fresh rollouts, and return the messages that are new."""
        self._steps.append(metrics)
        new = {name: message for name, message in self._check() if name not in self.findings}
        self.findings |= new
        return list(new.values())

    def _last(self, name: str, count: int) -> list[float]:
        """Return a metric's last `count` values, or only NaN, which meets no condition, if there are fewer."""
        values = [step.get(name, math.nan) for step in self._steps][-count:]
        return values if len(values) == count else [math.nan]

    def _check(self) -> Iterator[tuple[str, str]]:
        if (share := fmean(self._last("completions/clipped_ratio", _SHORT))) >= _NEARLY_ALL:
            message = f"In the last {_SHORT} steps, {share:.0%} of the completions were cut off at the length limit."
            yield "length", f"{message} Raise `max_completion_length`, ask for shorter answers, or turn thinking off."
        if all(share == 1 for share in self._last("frac_reward_zero_std", _LONG)):
            yield (
                "signal",
                f"For {_LONG} steps, the completions of each prompt have all had the same reward, so there is nothing "
                f"to learn from. The mean reward is {fmean(self._last('reward', _LONG)):.3g}. If the model always "
                "fails, give partial credit or easier prompts, or raise `num_generations` or `temperature`. If it "
                "always succeeds, give harder prompts.",
            )
        for metric in (name for name in self._steps[-1] if name.startswith("rewards/") and name.endswith("/mean")):
            means, name = self._last(metric, _LONG), metric.removeprefix("rewards/").removesuffix("/mean")
            if all(mean == means[0] for mean in means) and set(self._last(f"rewards/{name}/std", _LONG)) == {0}:
                yield (
                    metric,
                    f"The reward `{name}` has given every completion {means[0]:.3g} for {_LONG} steps, so it teaches "
                    "nothing. Check it against the completions in report.html, or make it easier or harder to earn.",
                )
        if all(entropy < _COLLAPSED for entropy in self._last("entropy", _SHORT)):
            yield (
                "entropy",
                f"Entropy has been under {_COLLAPSED} for {_SHORT} steps, so the model has stopped trying other "
                "answers. Unless it has solved the task, lower `learning_rate`, or raise `entropy_coef`, "
                "`epsilon_high` or `temperature`.",
            )
        if (share := fmean(self._last("sampling/masked_token_share", _SHORT))) >= _MANY_MASKED:
            message = f"In the last {_SHORT} steps, importance correction masked {share:.0%} of the off-policy tokens."
            yield "masked", f"{message} {_OFF_POLICY_ADVICE}"
        elif (weight := fmean(self._last("sampling/importance_sampling_ratio/mean", _SHORT))) < _LOW_WEIGHT:
            message = f"In the last {_SHORT} steps, the mean importance weight of off-policy tokens was {weight:.2f}."
            yield "masked", f"{message} {_OFF_POLICY_ADVICE}"
