"""Reward functions in TRL's convention. Each gives 0 to 1, and None for a row that has no answer."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from ..data.prompts import text_of
from ..data.records import TypedFloat
from ..data.thinking import after_thinking
from .math_checker import check_answer
from .numbers import expected_number, final_number

_ROUNDING = Fraction(1, 1000)  # A tolerance below this is for rounding. A larger one is meant as it is.


def exact_match(
    completions: Sequence[Any], *, column: str = "answer", ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """1 where the completion is the answer, apart from white space around it. A list gives several answers."""

    def normal(text: Any) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    def score(text: str, answer: Any) -> float:
        accepted = answer if isinstance(answer, list) else [answer]
        return float(any(normal(text) == normal(spelling) for value in accepted for spelling in _spellings(value)))

    answers = _answers(columns, column)
    return [None if a is None else score(text_of(c), a) for c, a in zip(completions, answers, strict=True)]


def numeric_answer(
    completions: Sequence[Any], *, column: str = "answer", tolerance: float = 1e-6, **columns: Any
) -> list[float | None]:
    r"""1 where the completion's number is the answer, and 0 otherwise.

    That is the number in its last `\boxed{}`, or else its last number. Thinking does not count. It reads 1,234.5, -3,
    2e3, 1/4 and `\frac{1}{4}`.

    Args:
        completions: Texts, or lists of messages.
        column: The column with the answers: numbers, or worked answers that end in `#### number`.
        tolerance: How far off a number may be. For an answer that is smaller than that, it is a share of the answer.
    """

    def score(text: str, answer: Any) -> float:
        expected, given = expected_number(answer), final_number(after_thinking(text))
        return float(given is not None and abs(given - expected) <= _allowed_error(expected, tolerance))

    answers = _answers(columns, column)
    return [None if a is None else score(text_of(c), a) for c, a in zip(completions, answers, strict=True)]


def math_answer(
    completions: Sequence[Any], *, column: str = "answer", timeout: float = 5.0, **columns: Any
) -> list[float | None]:
    r"""1 where math-verify finds the completion's answer equal to the row's: an expression, a set or an interval.

    The answer is the last `\boxed{}`, or else what math-verify finds in the text. Thinking does not count. It gives
    None for a row whose own answer cannot be read.

    Args:
        completions: Texts, or lists of messages.
        column: The column with the answers: LaTeX, numbers, or worked answers with a box or `#### answer`.
        timeout: Seconds for one completion, after which it gets 0. The check runs in another process, so the limit
            holds on any thread.
    """
    if not timeout > 0:
        raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout}.")
    if find_spec("math_verify") is None:
        raise ValueError("`math_answer` needs math-verify: pip install math-verify")
    pairs = zip(completions, _answers(columns, column), strict=True)
    return [None if a is None else check_answer(after_thinking(text_of(c)), a, timeout) for c, a in pairs]


def regex_format(completions: Sequence[Any], *, pattern: str, **_: Any) -> list[float]:
    """1 where the whole completion, without white space around it, matches. `.` matches a newline too."""
    if control := re.search(r"[\x00-\x08]", pattern):  # what "\b" and "\1" become without an r
        raise ValueError(f'`pattern` has the control character {control[0]!r}. Write it as a raw string: r"...".')
    compiled = re.compile(pattern, re.DOTALL)
    return [float(compiled.fullmatch(text_of(completion).strip()) is not None) for completion in completions]


def length(completion_ids: Sequence[Sequence[int]], *, target: int, **_: Any) -> list[float]:
    """1 for a completion of `target` tokens, its stop token included. Half or twice as many give 0.5."""
    if target < 1:
        raise ValueError(f"`target` must be at least 1 token, not {target}.")
    return [min(len(ids), target) / max(len(ids), target) for ids in completion_ids]


def _answers(columns: Mapping[str, Any], column: str) -> list[Any]:
    if column not in columns:
        raise ValueError(f"The data has no column `{column}`. Name the one with the answers as `column`.")
    return [None if _is_blank(answer) else answer for answer in columns[column]]


def _spellings(answer: Any) -> list[Any]:
    if isinstance(answer, bool):
        return [answer, str(answer).lower()]  # as Python and as JSON write it
    typed = answer.text if isinstance(answer, TypedFloat) else answer
    # A table with a gap in a column of whole numbers holds them as floats.
    return [typed, int(answer)] if isinstance(answer, float) and answer.is_integer() else [typed]


def _is_blank(answer: Any) -> bool:
    return math.isnan(answer) if isinstance(answer, float) else isinstance(answer, str) and not answer.strip()


def _allowed_error(expected: Fraction, tolerance: float) -> Fraction:
    """An error as large as the answer itself would let 0 pass for 6.6e-34, or 3e-6 for 2e-6."""
    allowed, size = Fraction(tolerance), abs(expected)
    if not size or allowed >= _ROUNDING:
        return allowed
    return allowed * size if size <= allowed else min(allowed, _ROUNDING * size)
