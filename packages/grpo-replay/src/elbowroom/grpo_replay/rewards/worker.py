"""The other end of `workers`: it reads jobs until its input ends."""

import math
import os
import pickle
import random
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from ..background_loop import BackgroundLoop
from .functions import BatchRewards, RewardFunction

_GRACE = 5  # seconds


def serve() -> None:
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a reward may read and print
    os.dup2(2, 1)
    loop, functions = BackgroundLoop(), {}

    def load(pickled: dict[str, bytes]) -> None:
        functions.update({name: RewardFunction(pickle.loads(data), loop) for name, data in pickled.items()})

    def score(name: str, lists: Any, state: Any, timeout: float | None) -> BatchRewards:
        alarm = getattr(signal, "alarm", lambda _: 0)
        alarm(math.ceil(min(timeout, 2**30)) + _GRACE if timeout else 0)  # ends a hung worker whose trainer is gone
        # By the job, so that a reward's random numbers do not depend on which worker takes it.
        random.seed(f"{state.global_step}/{name}/{lists['completion_ids']}")
        for module, seed in (("numpy.random", "seed"), ("torch", "manual_seed")):
            if module in sys.modules:
                getattr(sys.modules[module], seed)(random.getrandbits(32))
        try:
            rewards = BatchRewards()
            rewards.by_function[name] = functions[name].score(lists, rewards.run_arguments(state))
            return rewards
        finally:
            alarm(0)

    try:
        _answer(replies, partial(load, pickle.load(jobs)))
        while True:
            _answer(replies, partial(score, *pickle.load(jobs)))
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _answer(replies: Any, work: Callable[[], Any]) -> None:
    try:
        data = pickle.dumps((work(), None))
    except Exception as error:
        data = pickle.dumps((None, f"{error}\n{''.join(traceback.format_exception(error.__cause__ or error))}"))
    replies.write(data)
    replies.flush()
