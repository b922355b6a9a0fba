"""The main loop of a reward worker process, which `workers.py` starts."""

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

_GRACE_SECONDS = 5


def serve() -> None:
    """Load the reward functions from stdin, then answer jobs on stdout until stdin closes."""
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A reward may read and print without corrupting the pipes.
    os.dup2(2, 1)
    loop = BackgroundLoop()
    functions: dict[str, RewardFunction] = {}

    def load(pickled: dict[str, bytes]) -> None:
        functions.update({name: RewardFunction(pickle.loads(data), loop) for name, data in pickled.items()})

    def score(name: str, lists: Any, state: Any, timeout: float | None) -> BatchRewards:
        """Run one job, with seeded random generators and an alarm past its time limit."""
        alarm = getattr(signal, "alarm", lambda _: 0)
        # The alarm ends a hung worker whose trainer is gone.
        alarm(math.ceil(min(timeout, 2**30)) + _GRACE_SECONDS if timeout else 0)
        # The seed comes from the job, so a reward's random numbers do not depend on which worker runs it.
        random.seed(f"{state.global_step}/{name}/{lists['completion_ids']}")
        for module, seed in (("numpy.random", "seed"), ("torch", "manual_seed")):
            if module in sys.modules:
                getattr(sys.modules[module], seed)(random.getrandbits(32))
        try:
            return functions[name].score(name, lists, state)
        finally:
            alarm(0)

    try:
        _answer(replies, partial(load, pickle.load(jobs)))
        while True:
            _answer(replies, partial(score, *pickle.load(jobs)))
    except (EOFError, BrokenPipeError):
        os._exit(0)


def _answer(replies: Any, job: Callable[[], Any]) -> None:
    """Run `job`, and write its result or its error with a traceback to `replies`."""
    try:
        data = pickle.dumps((job(), None))
    except Exception as error:
        data = pickle.dumps((None, f"{error}\n{''.join(traceback.format_exception(error.__cause__ or error))}"))
    replies.write(data)
    replies.flush()
