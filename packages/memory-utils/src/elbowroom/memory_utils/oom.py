"""Telling a lack of memory from other errors."""

import errno
import re
import traceback
from collections.abc import Iterator

import torch

_LACKS = re.compile(
    r"""
      \bout\ of\ memory\b(?!\ bounds)                      # the allocators of CUDA, HIP, XPU and MPS, and the drivers
    | _OUT_OF_(DEVICE_|HOST_)?MEMORY | ErrorOutOfMemory | cudaErrorMemoryAllocation
    | (BLAS|FFT|SOLVER|SPARSE|DNN|RAND)\w*_ALLOC(ATION)?_FAILED | miopenStatusAllocFailed | rocblas_status_memory_error
    | DefaultCPUAllocator:\ (can't\ allocate|not\ enough)\ memory
    | std::bad_alloc | \b(cannot|could\ not)\ allocate\ memory
    | ^Invalid\ buffer\ size:                              # MPS, past its largest buffer
    | PT_DEVMEM\ Allocation\ failed                        # HPU
    | cuDNN\ error:\ CUDNN_STATUS_NOT_SUPPORTED\.          # cuDNN's answer to a tensor that is too large
    """,
    re.VERBOSE | re.IGNORECASE,
)
# After these the device is unusable, and later calls fail with any message.
_FAULTS = re.compile(
    r"illegal (memory access|instruction)|device-side assert triggered|misaligned address|unspecified launch failure"
    r"|uncorrectable ECC|DEVICE_LOST|Memory access fault",
    re.IGNORECASE,
)


def should_reduce_batch_size(exception: BaseException) -> bool:
    """Whether it, or an error that led to it, is a lack of memory. It never raises."""
    return is_lack_of_memory(exception, None)


def is_lack_of_memory(error: BaseException, earlier: BaseException | None) -> bool:
    """`earlier` was being handled when the work began. Python chains it to every error, but it caused none."""
    try:
        links = list(_chain(error, earlier))
        if any(not isinstance(link, Exception) or _FAULTS.search(_text(link)) for link in links):
            return False
        return any(_is_lack(link, earlier) for link in links)
    except Exception:  # not an exception at all, or one whose own methods raise
        return False


def drop_locals(error: BaseException, earlier: BaseException | None) -> None:
    """Its traceback still prints, and no longer holds the failed work's tensors."""
    for link in _chain(error, earlier):
        traceback.clear_frames(link.__traceback__)


def _is_lack(error: BaseException, earlier: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(is_lack_of_memory(member, earlier) for member in error.exceptions)
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_LACKS.search(_text(error)))


def _text(error: BaseException) -> str:
    """Devices speak through `RuntimeError`. Another error that quotes one is about something else."""
    return str(error) if isinstance(error, RuntimeError) else ""


def _chain(error: BaseException | None, earlier: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen |= {id(error), id(earlier)}
        error = error.__cause__ if error.__suppress_context__ else error.__context__
