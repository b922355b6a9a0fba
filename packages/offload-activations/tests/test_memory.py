"""What moves, what stays, and that memory really falls."""

import contextlib
import ctypes
import gc
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from elbowroom.offload_activations import NoOpManager, OffloadActivations
from elbowroom.offload_activations.private_api import empty_pinned_cache
from elbowroom.offload_activations.saved import SavedStorage
from elbowroom.offload_activations.tiers import file as scratch
from elbowroom.offload_activations.tiers import place

SIZE = 2**16  # bytes


def leaf(size=SIZE, device="cpu"):
    return torch.randn(size // 4, device=device, requires_grad=True)


def watched_chain(x, length, after_step=lambda alive: None):
    """Gives the loss, and a function that tells which of the saved storages still exist."""
    storages = []

    def alive():
        return [index for index, storage in enumerate(storages) if not storage.expired()]

    for _ in range(length):
        x = x * 1.25
        storages.append(StorageWeakRef(x.untyped_storage()))
        x = x.sin()
        after_step(alive())
    return x.sum(), alive


@pytest.mark.parametrize(("options", "stay"), [({"device_budget": 4 * SIZE}, 4), ({"device_budget": "1MiB"}, 16)])
def test_the_latest_stay_within_the_budget(device, options, stay):
    with OffloadActivations(**options) as manager:
        loss, alive = watched_chain(leaf(device=device), 20)
    assert alive() == list(range(20 - stay, 20))
    loss.backward()
    stats = manager.stats
    assert (stats.offloaded_tensors, stats.kept_tensors, stats.peak_resident_bytes) == (20 - stay, stay, stay * SIZE)
    assert (stats.offloaded_bytes, stats.kept_bytes) == ((20 - stay) * SIZE, stay * SIZE)


def test_by_default_a_number_of_large_tensors_may_stay(monkeypatch):
    monkeypatch.setattr("elbowroom.offload_activations.hooks.DEFAULT_BUDGET", SIZE)
    with OffloadActivations(max_fwd_stash_size=3):
        _loss, alive = watched_chain(leaf(), 10)
    assert alive() == [7, 8, 9]


def test_a_slow_disk_slows_forward_and_no_queue_grows(monkeypatch):
    write, counts = scratch.ScratchFile.write, []
    monkeypatch.setattr(scratch.ScratchFile, "write", lambda *arguments: time.sleep(0.01) or write(*arguments))
    with OffloadActivations(device_budget=4 * SIZE) as manager:
        watched_chain(leaf(), 30, lambda alive: counts.append(len(alive)))
    assert max(counts) == 5  # with the one that was just saved
    assert manager.stats.wait_seconds > 0.02


def test_backward_reads_ahead_in_order_and_within_the_budget(monkeypatch):
    events, read = [], scratch.ScratchFile.read
    monkeypatch.setattr(
        scratch.ScratchFile, "read", lambda *a: events.append(("read", a[2] // (SIZE + 4096))) or read(*a)
    )
    x = leaf()
    with OffloadActivations(device_budget=3 * SIZE, use_streams=False):
        for index in range(7):
            x = (x * 1.25).sin()
            x.grad_fn.register_hook(lambda *_, index=index: events.append(("used", index)))
    x.sum().backward()
    assert [event[0] for event, _ in events] == list("ururururuuu")
    places = [number for event, number in events if event == "read"]
    assert places == sorted(places, reverse=True)


def test_a_retained_graph_leaves_again(chain):
    x = leaf()
    with OffloadActivations(device_budget=3 * SIZE) as manager:
        loss = chain(x, 20)
    for _ in range(3):
        loss.backward(retain_graph=True)
    assert manager.stats.peak_resident_bytes == 3 * SIZE


def test_backward_may_start_while_copies_are_under_way(chain, same, monkeypatch):
    release, write = threading.Event(), scratch.ScratchFile.write
    monkeypatch.setattr(scratch.ScratchFile, "write", lambda *arguments: release.wait(20) and write(*arguments))
    x, manager = leaf(), OffloadActivations(device_budget=8 * SIZE)
    with manager:
        got = torch.autograd.grad(chain(x, 8), x)
    release.set()
    with manager:
        same([got, torch.autograd.grad(chain(x, 30), x)], [torch.autograd.grad(chain(x, n), x) for n in (8, 30)])


def test_a_storage_that_is_saved_several_times_moves_once(eager, device):
    def forward(hidden):
        return hidden.sin().sum() + hidden.view(64, -1).T.cos().sum() + hidden[100:].square().sum()

    with eager:
        loss = forward(leaf(device=device) * 2)
    loss.backward()
    stats = eager.stats
    assert (stats.offloaded_bytes, stats.deduplicated_tensors, stats.deduplicated_bytes) == (SIZE, 2, 2 * SIZE - 400)


@pytest.mark.parametrize(("part", "moved"), [((slice(8, 10),), 8192), ((slice(None), 5), 4096), ((0, slice(3)), 0)])
def test_a_small_view_frees_its_storage_and_moves_alone(eager, device, same, part, moved):
    x = torch.randn(1024, 1024, device=device, requires_grad=True)
    with eager:
        hidden = x * 2
        loss, storage = hidden[part].sin().sum(), StorageWeakRef(hidden.untyped_storage())
        del hidden
    assert (storage.expired(), eager.stats.offloaded_bytes) == (True, moved)
    same(torch.autograd.grad(loss, x), torch.autograd.grad((x * 2)[part].sin().sum(), x))


def test_parameters_small_tensors_and_the_no_op_manager(eager, chain, device):
    frozen, x = nn.Linear(128, 128, device=device).requires_grad_(False), leaf(device=device).view(128, 128)
    weight = frozen.weight
    with eager:
        losses = [frozen(x), x @ weight[:, 3:], x @ weight.data.T, x * weight.view(torch.int32), chain(leaf(1020))]
        with NoOpManager():
            losses.append(chain(x))
    sum(loss.sum() for loss in losses).backward()
    assert eager.stats.offloaded_tensors == 0


def test_branches_that_never_reach_the_loss_leave_nothing(eager, chain, open_files):
    gc.disable()
    try:
        sizes = []
        for _ in range(100):
            with eager:
                x = leaf()
                unused, alive = watched_chain(x, 3)
                loss = chain(x, 3)
            loss.backward()
            del unused
            sizes.append(os.fstat(open_files()[0]).st_size)
            assert not alive()
    finally:
        gc.enable()
    assert max(sizes) <= 8 * (SIZE + 4096)
    assert not eager._schedulers[torch.device("cpu")]._entries


def cached_pages(descriptor):
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY) as mapped:
        flags, start = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE + 1), ctypes.c_char.from_buffer(mapped)
        assert ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(mapped)), flags) == 0
        del start
    return sum(flag & 1 for flag in flags.raw)


@pytest.mark.parametrize("direct", [True, False])
def test_bytes_stay_out_of_the_page_cache(eager, chain, same, open_files, tmp_path, monkeypatch, direct):
    if place.is_ram_backed(tmp_path):
        pytest.skip("the temporary folder is memory")
    if not direct:
        monkeypatch.setattr(scratch, "_bypass_cache", lambda _: False)
    x, after_forward, after_backward = leaf(2**20), [], []
    for _ in range(3):  # A busy kernel may decline to drop pages, so the best round counts.
        with eager:
            loss = chain(x)
        (descriptor,) = open_files()
        assert os.fstat(descriptor).st_size >= 8 * 2**20
        after_forward.append(cached_pages(descriptor))
        same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x), x))
        after_backward.append(cached_pages(descriptor))
    counted = max if direct else min
    assert max(counted(after_forward), counted(after_backward)) < (10 if direct else 1000)  # of over 2000


def test_closing_gives_the_file_back_once_no_graph_needs_it(eager, chain, open_files):
    with eager:
        loss = chain(leaf())
    eager.close()
    assert len(open_files()) == 1
    loss.backward()
    deadline = time.monotonic() + 10
    while open_files() and time.monotonic() < deadline:  # a worker may still be letting go of its job
        time.sleep(0.01)
    assert not open_files()


SCRIPT = """
import re, sys, torch
from elbowroom.offload_activations import OffloadActivations
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
manager, x, before = OffloadActivations(offload_dir=sys.argv[1]), torch.randn(2**20, requires_grad=True), peak()
for step in range(2):
    with manager:
        hidden = x
        for _ in range(256):
            hidden = (hidden * 1.25).sin()
    if step < 1:
        hidden.sum().backward()
print(peak() - before - before // 2, flush=True)  # glibc may keep half of the process, which a CUDA build doubles
input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rss_falls_with_default_options_and_a_kill_leaves_nothing(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        growth = int(child.stdout.readline())
        child.send_signal(signal.SIGKILL)
    # 1,024 MiB are saved. Growth is about 300, or 400 where the disk lags, and over 1,700 if the heap is not trimmed.
    assert growth < 600
    assert not list(tmp_path.iterdir())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_memory_falls(chain):
    def peak(context):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with context:
            loss = chain(x, 100)
        torch.autograd.grad(loss, x)
        return torch.cuda.max_memory_allocated() - before

    x = leaf(2**23, "cuda")
    assert peak(OffloadActivations()) < 0.15 * peak(contextlib.nullcontext())


@pytest.mark.skipif(not place.is_ram_backed(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_ram_backed_folder_is_named_and_not_chosen(chain, monkeypatch):
    manager = OffloadActivations(device_budget=0, offload_dir="/dev/shm")
    with pytest.warns(RuntimeWarning, match="/dev/shm is RAM-backed"), manager:
        chain(leaf())
    monkeypatch.setattr(place.tempfile, "gettempdir", lambda: "/dev/shm")
    assert place.is_ram_backed(Path("/var/tmp")) or place.default_folder() == Path("/var/tmp")


def test_work_for_each_tensor_does_not_grow_with_the_graph(monkeypatch):
    looks, is_unshared = [], SavedStorage.is_unshared
    monkeypatch.setattr(SavedStorage, "is_unshared", lambda storage: looks.append(1) or is_unshared(storage))
    outputs = [leaf(2048)]
    with OffloadActivations():
        for _ in range(1000):
            outputs.append(outputs[-1].tanh())
    outputs[-1].sum().backward()
    assert len(looks) < 50 * 1000


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("host_budget", ["64MiB", 0], ids=["the pool", "the disk's buffers"])
def test_close_gives_pinned_memory_back_once_no_graph_needs_it(chain, same, tmp_path, monkeypatch, host_budget):
    def pinned():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    def finish_slowly(future, result, set_result=Future.set_result):  # A pool's thread still holds the job here.
        set_result(future, result)
        time.sleep(0.2)

    monkeypatch.setattr(Future, "set_result", finish_slowly)
    gc.collect()
    empty_pinned_cache()
    x, before = leaf(2**20, "cuda"), pinned()
    with (manager := OffloadActivations(device_budget=0, host_budget=host_budget, offload_dir=tmp_path)):
        loss = chain(x, 4)
    manager.close()
    assert pinned() >= before + 2**23
    got = torch.autograd.grad(loss, x)
    del loss
    assert pinned() <= before + 2**10
    same(got, torch.autograd.grad(chain(x, 4), x))
