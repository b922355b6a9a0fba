"""Saving a run that ends before its last step, whatever ends it."""

import errno
import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..checkpoint.signals import StopRequests, exit_for_signal
from ..errors import CheckpointWriteError
from ..report.reporter import print_above_bar
from .loop import TrainingLoop

logger = logging.getLogger(__name__)

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def saving_on_exit(loop: TrainingLoop, stop_requests: StopRequests) -> Iterator[None]:
    """If the block raises, save the last complete step and say where. The error goes on, with that as a note."""
    try:
        yield
        if stop_requests.received:  # It came after the last step.
            exit_for_signal(stop_requests.received)
    except CheckpointWriteError:
        raise
    except BaseException as error:
        with stop_requests.uninterruptible():
            stop_requests.stop_grace_timer()
            signal = stop_requests.received
            if "memory" in f"{type(error)} {error}".lower():
                traceback.clear_frames(error.__traceback__)  # They hold the tensors of the step that failed.
            try:
                outcome = _save(loop, is_asked=bool(signal))
            except Exception as failure:
                if signal:
                    raise
                logger.error(outcome := f"The run could not be saved. {failure}")
            else:
                with suppress(OSError):  # The terminal may be gone.
                    if outcome and loop.ranks.index == 0:
                        print_above_bar(outcome)
        # A signal to the whole job also ends workers and servers, and they may go first. A launcher signals the
        # other ranks because of an error, so with several only an earlier signal counts.
        signal = signal or (stop_requests.received if loop.ranks.count == 1 else 0)
        if signal and isinstance(error, Exception):
            logger.warning("The step was given up: %s", error)
            exit_for_signal(signal)
        if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
            raise OSError(
                error.errno, f"{error.strerror}. {loop.checkpoints.describe_last()}", error.filename
            ) from error
        if outcome:
            error.add_note(outcome)
        raise


def close_quietly(close: Callable[[], object]) -> None:
    """Call `close` and only log a failure, which must not hide the run's error or keep a script from saving."""
    try:
        close()
    except Exception as error:
        logger.warning("The run could not close all that it had open: %r", error)


def _save(loop: TrainingLoop, is_asked: bool) -> str:
    """Save, and return what to tell the user. An error before the first update leaves nothing to save."""
    step, ranks, checkpoints, is_torn = loop.state.global_step, loop.ranks, loop.checkpoints, False
    if step == checkpoints.first_step and not is_asked:
        return ""
    if checkpoints.needs_saving(step):
        are_all_here = ranks.all_exit_at(step)
        if not are_all_here and ranks.is_sharded:
            raise RuntimeError(f"Under `fsdp` that needs every rank. {checkpoints.describe_last()}")
        if not are_all_here and ranks.index:
            return ""
        is_torn = loop.save_last_step(alone=not are_all_here)
    outcome = f"Saved at step {step}, in {checkpoints.last_folder}."
    if is_torn:
        outcome = f"The update was cut short. {checkpoints.last_folder} has step {step}, and a part of the next one."
    return f"{outcome} To go on, set `resume_from_checkpoint` to true."
