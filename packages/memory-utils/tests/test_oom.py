"""Which errors are out-of-memory errors, and releasing memory."""

import errno
import gc
import sys
import weakref

import pytest
import torch
from torch import nn

from elbowroom.memory_utils import clear_device_cache, release_memory, should_reduce_batch_size

OOM_MESSAGES = [
    "CUDA out of memory. Tried to allocate 2.00 GiB.",
    "HIP out of memory.",
    "NPU out of memory.",
    "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    "MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 464.00 KiB)",
    "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input.",
    "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
    "std::bad_alloc",
]
OTHERS = [
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: device-side assert triggered, after CUDA out of memory.",
    "CUBLAS_STATUS_EXECUTION_FAILED",
    "out of resource: shared memory, Required: 131072",
    "The index is out of memory bounds",
    "",
]


def chained(outer, inner, how="__cause__"):
    setattr(outer, how, inner)
    return outer


class UnprintableError(RuntimeError):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("text", OOM_MESSAGES + OTHERS)
def test_messages(text):
    assert should_reduce_batch_size(RuntimeError(text)) == (text in OOM_MESSAGES)


def test_types_and_chains():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    ooms = [real.value, torch.OutOfMemoryError("any"), MemoryError(), OSError(errno.ENOMEM, "")]
    ooms += [chained(KeyError(), MemoryError()), chained(KeyError(), MemoryError(), "__context__")]
    assert all(map(should_reduce_batch_size, [*ooms, ExceptionGroup("", ooms)]))

    loop = KeyError()
    others = [None, "CUDA out of memory.", ValueError(OOM_MESSAGES[0]), RuntimeError(1, 2), RuntimeError(None)]
    others += [UnprintableError(), chained(loop, loop), chained(KeyboardInterrupt(), MemoryError())]
    others += [chained(RuntimeError(OTHERS[0]), MemoryError()), chained(MemoryError(), RuntimeError(OTHERS[0]))]
    others += [chained(chained(KeyError(), MemoryError(), "__context__"), None)]  # `from None`
    assert not any(map(should_reduce_batch_size, [*others, ExceptionGroup("", [MemoryError(), KeyError()])]))


def test_a_model_in_a_cycle_is_released(device, held):
    measure = torch.cuda.memory_allocated if device == "cuda" else held
    assert release_memory() == []
    before, model = measure(), nn.Linear(4096, 4096, device=device)
    model(torch.ones(2, 4096, device=device)).sum().backward()
    model.cycle, watch = [model], weakref.ref(model.weight)
    assert measure() > before + 2**26
    gc.disable()
    try:
        model, other = release_memory(model, 1)
        assert (model, other, sys.getprofile(), watch()) == (None, None, None, None)
    finally:
        gc.enable()
    assert measure() <= before + (0 if device == "cuda" else 2**25)


def test_garbage_is_collected_only_when_asked(monkeypatch):
    calls = []
    monkeypatch.setattr(gc, "collect", lambda: calls.append(1))
    clear_device_cache()
    clear_device_cache(garbage_collection=True)
    assert calls == [1]
