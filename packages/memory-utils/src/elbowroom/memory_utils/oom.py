"""Tell out-of-memory (OOM) errors from other errors."""

import errno
import re
import traceback
from collections.abc import Iterator

import torch

_OOM_MESSAGES = re.compile(
    r"""
      \bout\ of\ memory\b(?!\ bounds)                      # CUDA, HIP, XPU and MPS allocators, and drivers
    | _OUT_OF_(DEVICE_|HOST_)?MEMORY | ErrorOutOfMemory | cudaErrorMemoryAllocation
    | (BLAS|FFT|SOLVER|SPARSE|DNN|RAND)\w*_ALLOC(ATION)?_FAILED | miopenStatusAllocFailed | rocblas_status_memory_error
    | DefaultCPUAllocator:\ (can't\ allocate|not\ enough)\ memory
    | std::bad_alloc | \b(cannot|could\ not)\ allocate\ memory
    | ^Invalid\ buffer\ size:                              # MPS, for a buffer over its size limit
    | PT_DEVMEM\ Allocation\ failed                        # HPU
    | cuDNN\ error:\ CUDNN_STATUS_NOT_SUPPORTED\.          # cuDNN, for a tensor that is too large
    """,
    re.VERBOSE | re.IGNORECASE,
)
# After one of these faults the device is unusable, and later calls fail with any message.
_DEVICE_FAULTS = re.compile(
    r"illegal (memory access|instruction)|device-side assert triggered|misaligned address|unspecified launch failure"
    r"|uncorrectable ECC|DEVICE_LOST|Memory access fault",
    re.IGNORECASE,
)


def should_reduce_batch_size(exception: BaseException) -> bool:
    """Return whether an exception means that memory ran out, so that a smaller batch may succeed.

    Args:
        exception: The exception to classify. The exceptions that are chained to it count too.

    Returns:
        True for an out-of-memory error on the host or on an accelerator. False for anything else, and whenever the
        chain has a device fault, such as an illegal memory access. This function never raises.
    """
    return is_oom(exception, None)


def is_oom(error: BaseException, outer_error: BaseException | None) -> bool:
    """Return whether `error`, or an error that led to it, is an OOM error.

    `outer_error` is the exception that was already being handled when the attempt began. Python chains it to every
    new error, but it did not cause them, so it is skipped.
    """
    try:
        links = list(_chain(error, outer_error))
        if any(not isinstance(link, Exception) or _DEVICE_FAULTS.search(_message(link)) for link in links):
            return False
        return any(_is_oom_itself(link, outer_error) for link in links)
    except Exception:  # `error` is not an exception, or one of its methods raised.
        return False


def clear_traceback_locals(error: BaseException, outer_error: BaseException | None) -> None:
    """Free the tensors that the traceback of `error` keeps alive. The traceback can still be printed."""
    for link in _chain(error, outer_error):
        traceback.clear_frames(link.__traceback__)


def _is_oom_itself(error: BaseException, outer_error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(is_oom(member, outer_error) for member in error.exceptions)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OOM_MESSAGES.search(_message(error)))


def _message(error: BaseException) -> str:
    """Return the message of a `RuntimeError`. Devices raise no other type, so other messages are ignored."""
    return str(error) if isinstance(error, RuntimeError) else ""


def _chain(error: BaseException | None, outer_error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes, stopping at `outer_error` or at a cycle."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen |= {id(error), id(outer_error)}
        error = error.__cause__ if error.__suppress_context__ else error.__context__
