"""Built-in reward functions in TRL's convention. Rewards are between 0 and 1, or None for a row with no answer."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from importlib.util import find_spec
from typing import Any

from ..data.records import TypedFloat
from ..data.rows import text_of
from ..data.thinking import after_thinking
from .math_checker import check_answer
from .numbers import expected_number, final_number

_ROUNDING = Fraction(1, 1000)  # A tolerance below this is for rounding. A larger one is used unchanged.


def exact_match(
    completions: Sequence[Any], *, column: str = "answer", ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """Reward completions that equal the row's answer, ignoring white space around both.

    Args:
        completions: The completions, as texts or as lists of messages.
        column: The column that holds the answers. A cell may hold a list of accepted answers.
        ignore_case: Whether upper and lower case count as equal.
        **columns: The data's columns, each with one value per completion. Only `column` is read.

    Returns:
        For each completion, 1.0 if it matches, 0.0 if not, and None if its row has no answer.

    Raises:
        ValueError: If `column` is missing, or its length differs from that of `completions`.
    """

    def normalized(text: Any) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    def score(text: str, answer: Any) -> float:
        accepted = answer if isinstance(answer, list) else [answer]
        return float(
            any(normalized(text) == normalized(spelling) for value in accepted for spelling in _spellings(value))
        )

    return _score_all(score, completions, columns, column)


def numeric_answer(
    completions: Sequence[Any], *, column: str = "answer", tolerance: float = 1e-6, **columns: Any
) -> list[float | None]:
    r"""Reward completions whose final number equals the row's answer.

    The final number is the one in the last `\boxed{}`, or else the last number in the text. Thinking is ignored.
    Numbers may be written like 1,234.5, -3, 2e3, 1/4 or `\frac{1}{4}`.

    Args:
        completions: The completions, as texts or as lists of messages.
        column: The column that holds the answers: numbers, or worked solutions with a box or a final `#### number`.
        tolerance: The largest absolute error that is accepted. A tolerance below 0.001 never allows more than 0.1% of
            a nonzero answer, and is a relative error for an answer that is smaller than the tolerance.
        **columns: The data's columns, each with one value per completion. Only `column` is read.

    Returns:
        For each completion, 1.0 if its number is right, 0.0 if not, and None if its row has no answer.

    Raises:
        ValueError: If an answer is not a number, or `column` is missing or differs in length from `completions`.
    """

    def score(text: str, answer: Any) -> float:
        expected, given = expected_number(answer), final_number(after_thinking(text))
        return float(given is not None and abs(given - expected) <= _allowed_error(expected, tolerance))

    return _score_all(score, completions, columns, column)


def math_answer(
    completions: Sequence[Any], *, column: str = "answer", timeout: float = 5.0, **columns: Any
) -> list[float | None]:
    r"""Reward completions whose answer math-verify finds equal to the row's expression, set or interval.

    The answer is the last `\boxed{}`, or else what math-verify finds in the text. Thinking is ignored.

    Args:
        completions: The completions, as texts or as lists of messages.
        column: The column that holds the answers: LaTeX, numbers, or worked solutions with a box or a final
            `#### answer`. A cell may hold a list of accepted answers.
        timeout: The seconds allowed for checking one completion. The check runs in another process, so the limit
            works on any thread.
        **columns: The data's columns, each with one value per completion. Only `column` is read.

    Returns:
        For each completion, 1.0 if its answer is right, 0.0 if it is wrong or the check times out, and None if its
        row's answer is missing or cannot be parsed.

    Raises:
        ValueError: If `timeout` is not positive, math-verify is not installed, or `column` is missing or differs in
            length from `completions`.
        RewardError: If the checking process raises an error or dies.
    """
    if not timeout > 0:
        raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout}.")
    if find_spec("math_verify") is None:
        raise ValueError("`math_answer` needs math-verify: pip install math-verify")

    def score(text: str, answer: Any) -> float | None:
        return check_answer(after_thinking(text), answer, timeout)

    return _score_all(score, completions, columns, column)


def regex_format(completions: Sequence[Any], *, pattern: str, **_: Any) -> list[float]:
    """Reward completions that match a regular expression in full, ignoring white space around them.

    Args:
        completions: The completions, as texts or as lists of messages.
        pattern: The regular expression. `.` also matches a newline.
        **_: The trainer's other keywords, which are ignored.

    Returns:
        For each completion, 1.0 if it matches and 0.0 if not.

    Raises:
        ValueError: If `pattern` has a control character, as happens when it is not written as a raw string.
        re.error: If `pattern` is not a valid regular expression.
    """
    if control := re.search(r"[\x00-\x08]", pattern):  # "\b" and "\1" become these outside a raw string.
        raise ValueError(f'`pattern` has the control character {control[0]!r}. Write it as a raw string: r"...".')
    compiled = re.compile(pattern, re.DOTALL)
    return [float(compiled.fullmatch(text_of(completion).strip()) is not None) for completion in completions]


def length(completion_ids: Sequence[Sequence[int]], *, target: int, **_: Any) -> list[float]:
    """Reward completions for being close to a target length.

    Args:
        completion_ids: The token ids of each completion, including its stop token.
        target: The length in tokens that scores 1.0.
        **_: The trainer's other keywords, which are ignored.

    Returns:
        For each completion, the smaller of its length and `target`, divided by the larger. Half or twice the target
        scores 0.5.

    Raises:
        ValueError: If `target` is less than 1.
    """
    if target < 1:
        raise ValueError(f"`target` must be at least 1 token, not {target}.")
    return [min(len(ids), target) / max(len(ids), target) for ids in completion_ids]


def _score_all(
    score: Callable[[str, Any], float | None], completions: Sequence[Any], columns: Mapping[str, Any], column: str
) -> list[float | None]:
    """Call `score` on each completion's text and its row's answer. A row with a blank answer scores None."""
    if column not in columns:
        raise ValueError(f"The data has no column `{column}`. Name the one with the answers as `column`.")
    pairs = zip(completions, columns[column], strict=True)
    return [None if _is_blank(answer) else score(text_of(completion), answer) for completion, answer in pairs]


def _spellings(answer: Any) -> list[Any]:
    """Return the ways in which a data file may have spelt an answer."""
    if isinstance(answer, bool):
        return [answer, str(answer).lower()]  # These are Python's spelling and JSON's.
    typed = answer.text if isinstance(answer, TypedFloat) else answer
    # A table with a gap in a column of whole numbers holds them as floats.
    return [typed, int(answer)] if isinstance(answer, float) and answer.is_integer() else [typed]


def _is_blank(answer: Any) -> bool:
    if isinstance(answer, float):
        return math.isnan(answer)
    return answer is None or (isinstance(answer, str) and not answer.strip())


def _allowed_error(expected: Fraction, tolerance: float) -> Fraction:
    """Return the error allowed for an answer.

    It shrinks for a tiny answer. Otherwise 0 would pass for 6.6e-34, and 3e-6 for 2e-6.
    """
    allowed, size = Fraction(tolerance), abs(expected)
    if not size or allowed >= _ROUNDING:
        return allowed
    return allowed * size if size <= allowed else min(allowed, _ROUNDING * size)
