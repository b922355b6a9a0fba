"""Comparing answers with math-verify, in a process that can be stopped.

math-verify's own time limit is a signal. That works only on the main thread, and cannot stop one long operation,
such as a tower of powers.
"""

import functools
import logging
import os
import re
import threading
from types import SimpleNamespace
from typing import Any

from .numbers import last_box
from .workers import Workers

logger = logging.getLogger(__name__)

_STARTING_TIMEOUT = 120.0  # The first check gets this many seconds, because it imports SymPy.
_DASH, _WORD = re.compile("[\u2010-\u2013\u2212]"), re.compile("[A-Za-z]{4,}")
_lock = threading.Lock()


def check_answer(text: str, answer: Any, timeout: float) -> float | None:
    """Return 1.0 if `text` states the row's `answer`, 0.0 if not, and None if `answer` cannot be parsed.

    `answer` may be a list of accepted answers. A check that takes more than `timeout` seconds scores 0.0.
    """
    if isinstance(answer, list):
        rewards = (check_answer(text, accepted, timeout) for accepted in answer)
        return max((reward for reward in rewards if reward is not None), default=None)
    box = last_box(text := _DASH.sub("-", text))
    if not (text if box is None else box).strip():
        text = "\\boxed{\\text{?}}"  # The row's answer is still parsed, in case it is invalid.
    elif box is not None:
        text = _boxed(box)
        # Words are compared as text. math-verify would read them as products of letters.
        if _WORD.fullmatch(box.strip()) and _WORD.fullmatch(str(answer).strip()):
            return float(box.strip().casefold() == str(answer).strip().casefold())
    with _lock:
        reward = _checker(os.getpid()).check(text, _as_latex(answer), timeout)
    if reward is None:
        _warn_once(str(answer)[-200:])
    return reward


class _Checker:
    """One worker process that runs math-verify. It warms up after each start, outside the time limit."""

    def __init__(self) -> None:
        self._workers = Workers({"math_answer": _compare}, 1, None)
        self._is_ready = False

    def check(self, text: str, expected: str, timeout: float) -> float | None:
        if not self._is_ready:
            self._ask(r"\boxed{\frac{x}{2}}", r"\boxed{0.5x}", _STARTING_TIMEOUT)
        rewards = self._ask(text, expected, timeout)
        self._is_ready = rewards is not None  # A worker that timed out has been killed.
        return 0.0 if rewards is None else rewards.by_function["math_answer"][0]

    def _ask(self, text: str, expected: str, timeout: float) -> Any:
        self._workers.timeout = timeout
        lists = {"prompts": [expected], "completions": [text], "completion_ids": [[]]}
        return self._workers.caller()("math_answer", lists, SimpleNamespace(global_step=0))


@functools.cache
def _checker(process: int) -> _Checker:
    """Return the checker of a process. Each has its own, because a fork must not use its parent's pipes."""
    return _Checker()


@functools.lru_cache(maxsize=1024)
def _warn_once(answer: str) -> None:
    logger.warning("math-verify cannot read the answer %r, so `math_answer` gives None for its row.", answer)


def _as_latex(answer: Any) -> str:
    """Box a bare answer such as `x^2 + 1`, from which math-verify would otherwise take only a number."""
    text = _DASH.sub("-", str(answer)).rpartition("####")[2].strip()
    if (box := last_box(text)) is not None:
        text = box
    elif "$" in text.replace("\\$", "")[1:] or "\\(" in text or "\\[" in text:
        return text
    return _boxed(text)


def _boxed(text: str) -> str:
    """Put text in a box, and rewrite 1e5 as a power of ten, since math-verify reads the e as Euler's number."""
    return "\\boxed{" + re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}", text.strip()) + "}"


def _compare(prompts: list[str], completions: list[str]) -> list[float | None]:
    """Compare one completion with the expected answer in `prompts`. This runs in the worker."""
    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own time limit is off.
    expected = parse(prompts[0], parsing_timeout=0)
    if not expected:
        return [None]
    given = parse(completions[0], parsing_timeout=0)
    return [float(verify(expected, given, float_rounding=_decimals_for(expected[0]), timeout_seconds=None))]


def _decimals_for(expected: Any) -> int:
    """Return how many decimals to compare. With math-verify's default of 6, 0 would pass for 6.6e-34."""
    import sympy

    if not (isinstance(expected, sympy.Expr) and expected.is_number and expected.is_real and expected.is_nonzero):
        return 6
    return max(6, 3 - int(sympy.log(abs(expected.evalf()), 10).evalf()))
