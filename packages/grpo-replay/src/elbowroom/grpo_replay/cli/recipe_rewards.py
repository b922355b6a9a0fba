"""The rewards that TRL's and open-r1's recipes name, with the meanings that they have there."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from ..data.rows import text_of
from ..rewards import math_answer

_THINK_THEN_ANSWER = re.compile(r"<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$", re.DOTALL | re.MULTILINE)
_TAGS = "<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"
_LONGEST, _PENALIZED = 1280, 256  # TRL's script has these lengths.


def accuracy_reward(completions: Sequence[Any], solution: Sequence[Any]) -> list[float | None]:
    """Give 1 to an answer that math-verify finds equal to the column `solution`."""
    return math_answer(completions, column="solution", solution=solution)


def reasoning_accuracy_reward(completions: Sequence[Any], solution: Sequence[Any]) -> list[float | None]:
    """Give the same, but 0 to a completion that has not finished thinking."""
    scores = zip(completions, accuracy_reward(completions, solution), strict=True)
    return [score if "</think>" in text_of(completion) else 0.0 for completion, score in scores]


def format_reward(completions: Sequence[Any]) -> list[float]:
    """Give 1 to a think block and then an answer block, with each tag on a line of its own."""
    return [float(bool(_THINK_THEN_ANSWER.match(text_of(completion)))) for completion in completions]


def tag_count_reward(completions: Sequence[Any]) -> list[float]:
    """Give a quarter for each of those four tags that appears once."""
    return [sum(text.count(tag) == 1 for tag in _TAGS) / len(_TAGS) for text in map(text_of, completions)]


def think_format_reward(completions: Sequence[Any]) -> list[float]:
    """Give 1 to a completion that starts with its only think block."""
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in map(text_of, completions)]


def soft_overlong_punishment_reward(completion_ids: Sequence[Sequence[int]]) -> list[float]:
    """Give DAPO's penalty, which falls from 0 to -1 over the last tokens before the limit."""
    return [max(min((_LONGEST - _PENALIZED - len(ids)) / _PENALIZED, 0.0), -1.0) for ids in completion_ids]


RECIPE_REWARDS: dict[str, Callable[..., Any]] = {
    "accuracy": accuracy_reward,
    "accuracy_reward": accuracy_reward,
    "reasoning_accuracy_reward": reasoning_accuracy_reward,
    "format": format_reward,
    "tag_count": tag_count_reward,
    "think_format_reward": think_format_reward,
    "get_soft_overlong_punishment": soft_overlong_punishment_reward,
}
