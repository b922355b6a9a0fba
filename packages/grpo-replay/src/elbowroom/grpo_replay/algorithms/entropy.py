"""What a step does with entropy: the weight of its bonus, and the choice of the tokens that have the most."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from ..config.settings import LossSettings
from ..types import Completion


class EntropyBonus:
    """The weight of the entropy bonus. An adaptive one follows Skywork-OR1 (arXiv:2505.22312)."""

    def __init__(self) -> None:
        self._coefficient: float | None = None
        self._was_low = False

    def weight(self, settings: LossSettings) -> float:
        """Return the weight for this step. An adaptive one is 0 until a step's entropy is down to the target."""
        if not settings.use_adaptive_entropy:
            return settings.entropy_coef
        return (self._coefficient or 0.0) if self._was_low else 0.0

    def follow(self, entropy: float, settings: LossSettings) -> float:
        """Move the adaptive coefficient after a step with this mean entropy, and return it."""
        present = settings.entropy_coef if self._coefficient is None else self._coefficient
        self._was_low = entropy <= settings.entropy_target
        if self._was_low:
            self._coefficient = min(present + settings.entropy_coef_delta, settings.entropy_coef_max)
        else:
            self._coefficient = max(present - settings.entropy_coef_delta, settings.entropy_coef_min)
        return self._coefficient

    def state_dict(self) -> dict[str, Any]:
        return {"coefficient": self._coefficient, "was_low": self._was_low}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._coefficient = state.get("coefficient")
        self._was_low = state.get("was_low", False)


def entropy_threshold(completions: Sequence[Completion], share: float) -> tuple[float, int]:
    """Return the least entropy among the top `share` of the model's own tokens, and how many tokens reach it."""
    rows = [compress(c.entropies or (), c.loss_mask or [True] * len(c.token_ids)) for c in completions]
    entropies = np.fromiter((value for row in rows for value in row), np.float64)
    if not len(entropies):
        return math.inf, 0
    kept = entropies[entropies >= np.float32(np.quantile(entropies, 1 - share))]
    return float(kept.min()), len(kept)
