"""Running reward functions in worker processes that can be killed. Each call scores one group."""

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
from .functions import Lists, without_partials

# This avoids multiprocessing. Its fork is unsafe beside threads and CUDA, and its spawn runs the user's script again.
_START = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from {0}.worker import serve; serve()"


class Workers:
    """A pool of reward workers. A worker starts when it is first needed, and again after `close`."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], count: int, timeout: float | None) -> None:
        self._functions = {name: _pickled(name, function) for name, function in functions.items()}
        self.timeout = timeout
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes] | None] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(None)
        self._running: set[subprocess.Popen[bytes]] = set()
        self._close_count = 0
        weakref.finalize(self, _end_all, self._running)

    def caller(self) -> Callable[..., Any]:
        """Return a function that scores in a worker, for one batch. `close` cancels its calls."""
        return partial(self._call, self._close_count)

    def close(self) -> None:
        self._close_count += 1
        _end_all(self._running)

    def _call(self, close_count: int, name: str, lists: Lists, state: Any) -> Any:
        """Score `lists` with the function `name` in an idle worker. Return None if it times out."""
        import cloudpickle

        plain = {key: value for key, value in vars(state).items() if isinstance(value, int | float | str | None)}
        job = cloudpickle.dumps((name, lists, SimpleNamespace(**plain), self.timeout))
        worker, late = self._idle.get(), threading.Event()
        try:
            if close_count != self._close_count:
                raise CancelledError
            if worker not in self._running:
                worker = self._start()
                _check(_exchange(worker, pickle.dumps(self._functions)))  # Import time is outside the time limit.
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
            if close_count != self._close_count:
                raise CancelledError from None
            if late.is_set():
                return None
            raise RewardError(f"The worker for the reward `{name}` ended with status {worker.returncode}.") from None
        finally:
            self._idle.put(worker)

    def _start(self) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-c", _START.format(__package__), json.dumps(list(map(str, sys.path)))]
        # A worker has its own session, so Ctrl-C does not reach it and the step can finish.
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._running.add(worker)
        return worker


def _exchange(worker: Any, message: bytes) -> Any:
    """Send a pickled message to a worker, and wait for its reply."""
    worker.stdin.write(message)
    worker.stdin.flush()
    return pickle.load(worker.stdout)  # The data comes from our own child process.


def _check(reply: tuple[Any, str | None]) -> Any:
    """Return the result in a worker's reply, or raise the error that it reports."""
    if reply[1] is not None:
        raise RewardError(reply[1])
    return reply[0]


@contextlib.contextmanager
def _deadline(seconds: float | None, worker: "subprocess.Popen[bytes]", late: threading.Event) -> Any:
    """Kill `worker` and set `late` if the block takes longer than `seconds`."""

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
    """Kill a worker and every process that its reward has started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg") and worker.returncode is None:
            os.killpg(worker.pid, signal.SIGKILL)
    worker.kill()


def _end(worker: Any, running: set[Any]) -> None:
    """Kill a worker, wait for it and close its pipes."""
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
    """Pickle a reward function, including its module's code if a worker could not import that module."""
    import cloudpickle

    module = sys.modules.get(getattr(without_partials(function), "__module__", ""))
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
