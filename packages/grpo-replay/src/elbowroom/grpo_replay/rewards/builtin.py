"""Reward functions in TRL's convention. Each gives 0 to 1, and None for a row that has no answer."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ..data.prompts import text_of

# A minus straight after a word or a number is a hyphen or a subtraction. Commas group thousands.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212][$\u20ac\u00a3]?)?"
    r"(?P<value>(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?)"
    r"(?:/(?P<divisor>[1-9]\d*))?",
    re.ASCII,
)
_LONGEST_NUMBER = 1000  # characters. Python refuses to read integers much longer.


def exact_match(
    completions: Sequence[Any], *, column: str = "answer", ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """1 where the completion is the answer, apart from white space around it. A list gives several answers."""

    def normal(text: Any) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    def score(text: str, answer: Any) -> float:
        accepted = answer if isinstance(answer, list) else [answer]
        # A table with a gap in a column of whole numbers holds them as floats.
        whole = [int(each) for each in accepted if isinstance(each, float) and each.is_integer()]
        return float(normal(text) in map(normal, accepted + whole))

    answers = _answers(columns, column)
    return [None if a is None else score(text_of(c), a) for c, a in zip(completions, answers, strict=True)]


def numeric_answer(
    completions: Sequence[Any], *, column: str = "answer", tolerance: float = 1e-6, **columns: Any
) -> list[float | None]:
    """1 where the completion's last number is within `tolerance` of the answer.

    It reads 1,234.5, -3, 2e3 and 1/4. The answer is a number, or a worked one that ends in `#### number`.
    """

    def score(text: str, answer: Any) -> float:
        expected = _expected_number(answer)
        matches = list(_NUMBER.finditer(text))
        if not matches or len(matches[-1][0]) > _LONGEST_NUMBER:
            return 0.0
        return float(abs(_value(matches[-1]) - expected) <= tolerance)

    answers = _answers(columns, column)
    return [None if a is None else score(text_of(c), a) for c, a in zip(completions, answers, strict=True)]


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


def _is_blank(answer: Any) -> bool:
    return math.isnan(answer) if isinstance(answer, float) else isinstance(answer, str) and not answer.strip()


def _expected_number(answer: Any) -> Fraction:
    text = str(answer).rpartition("####")[2].strip()
    match = _NUMBER.fullmatch(text.lstrip("+$\u20ac\u00a3").rstrip("%. "))
    if match is None:
        raise ValueError(f"The answer {text!r} is not a number. Write one like 1234.5 or 1,234.5.")
    return _value(match)


def _value(match: re.Match[str]) -> Fraction:
    value = Fraction(match["value"].replace(",", "")) / int(match["divisor"] or 1)
    return -value if match["sign"] else value
