"""Saving a run that ends before its last step, whatever ends it."""

import errno
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from .checkpoint.folders import CheckpointWriteError
from .checkpoint.signals import StopRequests, leave
from .parallel.ranks import Ranks
from .report.reporter import say
from .run import Run

logger = logging.getLogger(__name__)

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def saving_on_exit(run: Run, stop_requests: StopRequests, ranks: Ranks) -> Iterator[None]:
    """If the block raises, save the last whole step and say where. The error goes on, with that as a note."""
    try:
        yield
        if stop_requests.received:  # It came after the last step.
            leave(stop_requests.received)
    except CheckpointWriteError:
        raise
    except BaseException as error:
        with stop_requests.held():
            stop_requests.stop_clock()
            signal = stop_requests.received
            if "memory" in f"{type(error)} {error}".lower():
                traceback.clear_frames(error.__traceback__)  # They hold the tensors of the step that failed.
            try:
                outcome = _save(run, ranks, is_asked=bool(signal))
            except Exception as failure:
                if signal:
                    raise
                logger.error(outcome := f"The run could not be saved. {failure}")
            else:
                with suppress(OSError):  # The terminal may be gone.
                    if outcome and ranks.index == 0:
                        say(outcome)
        # A signal to the whole job also ends workers and servers, and they may go first. A launcher signals the
        # other ranks because of an error, so with several only an earlier signal counts.
        signal = signal or (stop_requests.received if ranks.count == 1 else 0)
        if signal and isinstance(error, Exception):
            logger.warning("The step was given up: %s", error)
            leave(signal)
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            raise OSError(error.errno, f"{error.strerror}. {run.whole_checkpoint_text()}", error.filename) from error
        if outcome:
            error.add_note(outcome)
        raise


def close_quietly(close: Callable[[], object]) -> None:
    """A failure to tidy up must neither hide the error that ended the run, nor keep a script from saving its model."""
    try:
        close()
    except Exception as error:
        logger.warning("The run could not close all that it had open: %r", error)


def _save(run: Run, ranks: Ranks, is_asked: bool) -> str:
    """Gives what to tell the user. An error before the first update leaves nothing to save."""
    step, is_torn = run.state.global_step, False
    if not (run.has_trained or is_asked):
        return ""
    if not run.is_saved:
        are_all_here = ranks.meet(step)
        if not are_all_here and ranks.is_sharded:
            raise RuntimeError(f"Under `fsdp` that needs every rank. {run.whole_checkpoint_text()}")
        if not are_all_here and ranks.index:
            return ""
        is_torn = run.save_last_step(alone=not are_all_here)
    torn = " The next update had begun, so some weights have a part of it." if is_torn else ""
    return f"Saved at step {step}, in {run.last_checkpoint}.{torn} To go on, set `resume_from_checkpoint` to true."
