"""What a run holds, and how near two runs must be."""

import ctypes
import gc
import re
import statistics
import subprocess
import sys

import torch

import simulated_cuda


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e in_use f g".split()]  # noqa: SIM905


_read_heap = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _read_heap is not None:
    _read_heap.restype = _Heap


def can_measure(device):
    return device == "cuda" or _read_heap is not None


def allocated(device):
    """By the allocator's own count. Without glibc, a CPU's is 0."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    heap = _Heap() if _read_heap is None else _read_heap()
    return heap.in_use + heap.mapped


class Rises:
    """Of allocated memory, from the start of each forward to the start of its backward."""

    def __init__(self, device):
        self._device, self._start, self.all = device, 0, []
        gc.collect()  # earlier runs' models

    def forward(self):
        gc.collect(1)  # or an earlier pass's garbage might go during this one
        self._start = allocated(self._device)

    def backward(self):
        self.all.append(allocated(self._device) - self._start)

    @property
    def usual(self):
        """A pass that loads a library or makes a buffer holds more."""
        return statistics.median_low(self.all)


def resident_bytes(*models):
    """Of weights. One that the models share counts once."""
    weights = {id(each): each for model in models for each in model.parameters()}
    storages = (each.untyped_storage() for each in weights.values() if not hasattr(each, "is_streamed"))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def assert_same_result(got, plain, names, device):
    """Bit for bit, unless the order of sums has changed. A GPU's kernels are not deterministic."""
    tolerance = {"rtol": 1e-3, "atol": 1e-5} if "pieces" in names or device == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close([got.loss, got.gradients], [plain.loss, plain.gradients], **tolerance)
    assert any(each.any() for each in got.gradients[-1])


def assert_saved_memory(got, plain, names, device):
    if "stream" in names:
        assert got.weight_bytes < 0.6 * plain.weight_bytes
    if "fp8" in names:
        assert plain.weight_bytes < 0.4 * plain.wide_bytes
    if "offload" in names:
        assert got.offloaded_bytes
    if {"offload", "checkpoint", "pieces"} & set(names) and can_measure(device):
        assert got.rises.usual < 0.6 * plain.rises.usual


def command(*arguments, shapes_only=True):
    full = [sys.executable, "-m", "elbowroom.grpo_replay", *arguments]
    # These runs are for their memory, so the simulated device need not compute them.
    environment = simulated_cuda.environment(shapes_only=shapes_only) | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(full, capture_output=True, text=True, env=environment)
    assert bool(done.returncode) == ("1MiB" in arguments), done.stderr[-3000:]  # that one is refused
    return done.stdout + done.stderr


def mib(pattern, text):
    found = re.search(pattern.format(r"([\d.]+)([MG])iB"), text)
    assert found, text
    return float(found[1]) * (1024 if found[2] == "G" else 1)
