"""The bindings that a CUDA build has in `torch._C`. torch.cuda's own Python runs on them unchanged."""

import atexit
import ctypes
import os
import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import _C

from . import graphs, streams
from .native import SETTINGS, native, stats_of, used_bytes

NAME = "Simulated H100"

_owner: int | None = None  # The process that started CUDA.


def add_bindings() -> None:
    """Call it before torch.cuda is imported."""
    cudart = SimpleNamespace(
        cudaMemGetInfo=lambda device: (native.card_bytes() - used_bytes(device), native.card_bytes()),
        cudaHostRegister=lambda address, size, _flags: native.pin(address, size),
        cudaHostUnregister=native.unpin,
    )
    vars(_C).update(
        _has_cuda=True,
        _cudart=cudart,
        _cuda_init=_start,
        _cuda_isInBadFork=lambda: _owner not in (None, os.getpid()),
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_getCompiledVersion=lambda: 13000,
        # Devices
        _cuda_getDeviceCount=lambda: SETTINGS.devices,
        _cuda_getDevice=native.get_device,
        _cuda_setDevice=native.set_device,
        _cuda_exchangeDevice=lambda device: _exchange_device(device, native.set_device),
        _cuda_maybeExchangeDevice=lambda device: _exchange_device(device, native.go_back_to_device),
        _cuda_hasPrimaryContext=lambda device: bool(native.is_context_open(device)),
        _cuda_sleep=lambda _cycles: native.count_launch("sleep"),
        _cuda_synchronize=native.synchronize,
        _cuda_get_sync_debug_mode=native.get_sync_debug_mode,
        _cuda_set_sync_debug_mode=native.set_sync_debug_mode,
        # Streams and graphs
        _CudaStreamBase=streams.StreamBase,
        _CudaEventBase=streams.EventBase,
        _cuda_getCurrentStream=streams.current_stream,
        _cuda_getCurrentRawStream=native.get_stream,
        _cuda_getDefaultStream=streams.default_stream,
        _cuda_setStream=streams.set_stream,
        _CUDAGraph=graphs.GraphBase,
        _graph_pool_handle=graphs.new_pool,
        _cuda_isCurrentStreamCapturing=lambda: bool(native.current_capture()),
        # Memory
        _cuda_emptyCache=native.empty_cache,
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peaks,
        _cuda_getMemoryFraction=lambda device: stats_of(device).limit / native.card_bytes(),
        _cuda_setMemoryFraction=_set_memory_fraction,
        _cuda_CUDAAllocator_AllocatorState=type("AllocatorState", (), {}),
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_clearCublasWorkspaces=native.clear_workspaces,
        _cuda_hostMemoryStats=lambda: {"allocated_bytes": {"current": native.pinned_bytes()}},
        _host_emptyCache=native.empty_pinned_cache,
    )


def finish() -> None:
    """Call it once torch is imported."""
    native.install_kernels()
    torch.version.cuda = "13.0"
    torch.cuda._get_device_properties = _properties
    torch.cuda._device_count_nvml = lambda: SETTINGS.devices
    # These reach for the C++ interface of a real caching allocator.
    for name in ("empty_cache", "memory_stats", "memory_allocated", "memory_reserved", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(torch.cuda, name))
    torch.accelerator.max_memory_allocated = torch.cuda.max_memory_allocated
    torch.accelerator.max_memory_reserved = torch.cuda.max_memory_reserved
    torch.accelerator.get_memory_info = torch.cuda.mem_get_info
    # A CPU build can neither make nor resize a storage on a CUDA device.
    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = _new_storage, _resize_storage
    if SETTINGS.shapes_only:
        # Streamed weights are never read in this mode, so the advice to page their files in is dropped.
        ctypes.CDLL.madvise = staticmethod(lambda *_: 0)
    # Autograd's device thread may wait for the GIL after a backward. Getting it in shutdown aborts the process.
    atexit.register(time.sleep, 0.2)


def _start() -> None:
    global _owner
    _owner = os.getpid()
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(SETTINGS.devices))
    for generator in torch.cuda.default_generators:
        native.set_default_generator(generator._cdata)
    os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_initialized", False))


def _exchange_device(device: int, move: Any) -> int:
    if device < 0:
        return -1
    earlier = native.get_device()
    move(device)
    return earlier


def _properties(device: int) -> SimpleNamespace:
    return SimpleNamespace(
        name=NAME,
        major=9,
        minor=0,
        total_memory=native.card_bytes(),
        multi_processor_count=132,
        warp_size=32,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
        L2_cache_size=50 * 2**20,
        uuid=f"00000000-0000-0000-0000-{device:012}",
    )


def _memory_stats(device: int) -> dict[str, Any]:
    stats = stats_of(device)
    return {
        "allocated_bytes": {"all": {"current": stats.allocated, "peak": stats.peak_allocated}},
        "reserved_bytes": {"all": {"current": stats.reserved, "peak": stats.peak_reserved}},
        "num_alloc_retries": stats.retries,
        "num_device_alloc": stats.segments,
    }


def _reset_peaks(device: int) -> None:
    stats = stats_of(device)
    stats.peak_allocated, stats.peak_reserved = stats.allocated, stats.reserved


def _set_memory_fraction(share: float, device: int) -> None:
    stats_of(device).limit = round(share * native.card_bytes())


def _new_storage(kind: type, *arguments: Any, device: Any = None, **options: Any) -> Any:
    if device is None or torch.device(device).type != "cuda":
        return _C.StorageBase.__new__(kind, *arguments, **options | ({} if device is None else {"device": device}))
    return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage: Any, size: int) -> Any:
    if not storage.is_cuda:
        return _C.StorageBase.resize_(storage, size)
    native.resize_device_storage(storage._cdata, size)
    return storage
