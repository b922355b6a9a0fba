"""Reward functions in processes of their own, which can be stopped. Each call takes one group."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from functools import partial
from importlib.machinery import PathFinder
from types import SimpleNamespace
from typing import Any

from ..errors import InputError, RewardError

# Not multiprocessing: a fork is unsafe beside threads and CUDA, and a spawn runs the user's script again.
_START = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from {0}.worker import serve; serve()"


class Workers:
    """They start at their first use, and again after `close`."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], count: int, timeout: float | None) -> None:
        self._functions = {name: _pickled(name, function) for name, function in functions.items()}
        self.timeout = timeout
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes] | None] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(None)
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closings = 0
        weakref.finalize(self, _end_all, self._running)

    def caller(self) -> Callable[..., Any]:
        """`call`, for one batch. Once `close` is called, its calls are cancelled."""
        return partial(self._call, self._closings)

    def close(self) -> None:
        self._closings += 1
        _end_all(self._running)

    def _call(self, closings: int, name: str, lists: Mapping[str, list[Any]], state: Any) -> Any:
        """The rewards, and what the function logged. None if it passed the time limit."""
        import cloudpickle

        plain = {key: each for key, each in vars(state).items() if isinstance(each, int | float | str | None)}
        job = cloudpickle.dumps((name, lists, SimpleNamespace(**plain), self.timeout))
        worker, late = self._idle.get(), threading.Event()
        try:
            if closings != self._closings:
                raise CancelledError
            if worker not in self._running:
                worker = self._start()
                _check(_exchange(worker, pickle.dumps(self._functions)))  # imports do not count against the limit
            assert worker is not None
            with _deadline(self.timeout, worker, late):
                reply = _exchange(worker, job)
            if late.is_set():
                _end(worker, self._running)
            return _check(reply)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            if isinstance(error, RewardError) or worker is None:
                raise
            _end(worker, self._running)
            if closings != self._closings:
                raise CancelledError from None
            if late.is_set():
                return None
            raise RewardError(f"The worker for the reward `{name}` ended with status {worker.returncode}.") from None
        finally:
            self._idle.put(worker)

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", _START.format(__package__), json.dumps(list(map(str, sys.path)))]
        # In a session of its own, so that Ctrl-C leaves the step to finish.
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._running.add(worker)
        return worker


def _exchange(worker: Any, message: bytes) -> Any:
    worker.stdin.write(message)
    worker.stdin.flush()
    return pickle.load(worker.stdout)  # from our own child


def _check(reply: tuple[Any, str | None]) -> Any:
    if reply[1] is not None:
        raise RewardError(reply[1])
    return reply[0]


@contextlib.contextmanager
def _deadline(seconds: float | None, worker: "subprocess.Popen[bytes]", late: threading.Event) -> Any:
    def expire() -> None:
        late.set()
        _kill(worker)

    timer = threading.Timer(seconds or threading.TIMEOUT_MAX, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _kill(worker: "subprocess.Popen[bytes]") -> None:
    """With whatever the reward has started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg") and worker.returncode is None:
            os.killpg(worker.pid, signal.SIGKILL)
    worker.kill()


def _end(worker: Any, running: set[Any]) -> None:
    running.discard(worker)
    _kill(worker)
    worker.wait()
    for pipe in (worker.stdin, worker.stdout):
        with contextlib.suppress(OSError):
            pipe.close()


def _end_all(running: set[Any]) -> None:
    for worker in list(running):
        _end(worker, running)


def _pickled(name: str, function: Any) -> bytes:
    """With its module's code, if a worker could not import that."""
    import cloudpickle

    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    module = sys.modules.get(getattr(inner, "__module__", ""))
    top = None if module is None else module.__name__.partition(".")[0]
    by_value = top not in (None, "__main__", "elbowroom") and PathFinder.find_spec(str(top)) is None
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"The reward `{name}` cannot go to a worker process: {error}.") from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
