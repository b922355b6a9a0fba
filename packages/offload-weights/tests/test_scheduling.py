"""The plan, reading ahead, and the GPU tier on a simulated device."""

import random
import sys
import threading
from collections import deque
from concurrent.futures import Future
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elbowroom.offload_weights import stream_weights
from elbowroom.offload_weights.stream import handle
from elbowroom.offload_weights.stream.plan import PlanItem, make_plan, min_budget, min_prefetch_budget
from elbowroom.offload_weights.tiers import cpu, gpu
from elbowroom.offload_weights.tiers.backing import Backing
from elbowroom.offload_weights.tiers.source import Run, Source

POISON = 255


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_leaves_room_for_every_module(seed):
    rng = random.Random(seed)
    items = [PlanItem(int(2 ** rng.uniform(3, 24)), rng.randrange(12), rng.random() < 0.1) for _ in range(25)]
    least, total = min_budget(items), sum(item.size for item in items)
    for budget in (least, min_prefetch_budget(items), rng.randint(least, total), total):
        kept, window = make_plan(items, budget)
        assert sum(items[index].size for index in kept) + window <= budget
        assert window >= min_budget([item for index, item in enumerate(items) if index not in kept])
    assert len(kept) == len(items)


def test_a_huge_head_stays_and_the_rest_is_spread():
    layers = [PlanItem(2**20, number, False) for number in range(100)]
    kept, window = make_plan([*layers, PlanItem(50 * 2**20, 100, False), PlanItem(2**30, 101, True)], 74 * 2**20)
    assert (window, kept) == (4 * 2**20, {*range(4, 100, 5), 100})


class Shuffled(nn.ModuleList):
    def forward(self, x):
        for pair in ((5, 2), (7, 0), (3, 6), (1, 4)):
            x = checkpoint(lambda x, pair=pair: self[pair[1]](self[pair[0]](x).sin()).sin(), x, use_reentrant=False)
        return x.sum()


def test_the_order_of_use_is_learned(monkeypatch):
    monkeypatch.setattr(cpu, "_COLD_OPERATIONS", 10**6)
    monkeypatch.setattr(cpu, "_PREFETCH_BYTES", 0)
    read, readers = cpu._read_ahead, set()
    monkeypatch.setattr(cpu, "_read_ahead", lambda chunk: readers.add(threading.current_thread()) or read(chunk))
    model, x = Shuffled(nn.Linear(256, 256, bias=False) for _ in range(8)), torch.randn(256, requires_grad=True)
    stats = stream_weights(model, budget=3 * 2**18).stats
    for _ in range(3):
        stats.reset()
        model(x).backward()
    assert stats.prefetched == stats.loads > 0
    assert readers - {threading.current_thread()}


class Event:
    def __init__(self, stream):
        self.stream, self.count = stream, stream.queued

    def span_numel(self):
        while self.stream.done < self.count:
            self.stream.done += 1
            self.stream.queue.popleft()()

    def query(self):
        return self.stream.done >= self.count

    def synchronize(self):
        if self.stream.gpu.heeds():
            self.span_numel()


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.queued, self.done = gpu, deque(), 0, 0

    def run(self, kernel):
        self.queue.append(kernel)
        self.queued += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        if self.gpu.heeds():
            self.run(event.span_numel)

    def wait_stream(self, stream):
        if self.gpu.heeds():
            self.run(Event(stream).span_numel)

    def synchronize(self):
        if self.gpu.heeds():
            Event(self).span_numel()


class SimulatedGpu:
    """It runs queued work only when a recorded wait forces it to. Each wait is known by its line in the source."""

    def __init__(self, ignored=None):
        self.ignored, self.waits, self.streams = ignored, set(), []
        self.compute = [self.new_stream(), self.new_stream()]
        self.current = self.compute[0]

    def heeds(self):
        self.waits.add(line := sys._getframe(2).f_lineno)
        return line != self.ignored

    def enter_thread(self):
        pass

    def release_pinned_memory(self):
        pass

    def current_stream(self):
        return self.current

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def device_memory(self, size):
        memory = torch.zeros(size, dtype=torch.uint8)
        self.current.run(partial(memory.fill_, POISON))  # its last owner's work
        return memory

    def pinned_memory(self, size):
        return torch.full((size,), POISON, dtype=torch.uint8)

    def copy(self, target, source, stream):
        stream.run(partial(target.copy_, source))


class AtOnce:
    """In the caller's thread, so that the order of work is the seed's alone."""

    def submit(self, job, *arguments):
        (future := Future()).set_result(job(*arguments))
        return future

    def shutdown(self):
        pass


def is_right(seed, ignored=None):
    rng, device, loads, seen = random.Random(seed), SimulatedGpu(ignored), [], []
    tier = gpu.GpuTier(device, 2**14)
    tier.workers = AtOnce()
    for step in range(40):
        device.current, action = rng.choice(device.compute), rng.random()
        if action < 0.4:
            size = rng.randint(1, 6000)
            backing = Backing(torch.full((size,), step, dtype=torch.uint8), is_pinned=rng.random() < 0.6)
            dtype = rng.choice([torch.uint8, torch.int16])  # The second is widened on the device.
            if load := tier.start(Source([Run(backing, 0, size, torch.uint8)], dtype), 0, size):
                loads.append((load, step))
        elif action < 0.7 and loads:
            load, value = rng.choice(loads)
            device.current.run(lambda values=load.finish(), value=value: seen.append(values.eq(value).all()))  # noqa: B008
        elif action < 0.92 and loads:
            loads.pop(rng.randrange(len(loads)))[0].release()
        else:
            Event(rng.choice(device.streams)).span_numel()
    for load, _ in loads:
        load.release()
    tier.close()
    tier.buffer.fill_(POISON)  # its next owner's work
    for stream in device.streams:
        Event(stream).span_numel()
    return all(seen) and tier.buffer.eq(POISON).all(), device.waits


def test_no_order_of_work_breaks_the_gpu_tier_and_every_wait_is_needed(monkeypatch):
    monkeypatch.setattr(gpu, "_STAGING_BYTES", 2048)
    monkeypatch.setattr(gpu, "_WIDENING_BYTES", 1024)
    results = [is_right(seed) for seed in range(60)]
    assert all(right for right, _ in results)
    waits = set().union(*(waits for _, waits in results))
    assert len(waits) == 5
    for wait in waits:
        assert not all(is_right(seed, wait)[0] for seed in range(200)), wait


def test_a_model_runs_through_the_gpu_tier_and_its_threads(same, monkeypatch):
    device = SimulatedGpu()
    device.copy = lambda target, source, _: target.data.copy_(source)
    device.device_memory = lambda size: torch.zeros(size, dtype=torch.uint8)
    monkeypatch.setattr(handle, "_make_tier", lambda _, budget, __: gpu.GpuTier(device, budget))
    widths = [64, 300, 90, 256, 256, 70, 310, 128, 256, 64]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:])).requires_grad_(False)
    x = torch.randn(3, 64, requires_grad=True)
    expected = torch.autograd.grad(model(x).square().sum(), x)
    stats = stream_weights(model, budget=2**19 + 2**16).stats
    for _ in range(3):
        same(torch.autograd.grad(model(x).square().sum(), x), expected)
    assert stats.prefetched
    assert stats.peak_bytes <= stats.budget_bytes
