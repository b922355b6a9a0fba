"""The GPU tiers on a simulated device, which runs queued work only when a recorded wait forces it to.

Freed memory is poisoned by the next work on its stream, as the caching allocator would allow.
"""

import random
import sys
import weakref
from collections import deque
from functools import partial

import pytest
import torch

from elbowroom.offload_activations.tiers import staged
from elbowroom.offload_activations.tiers.disk import DiskTier
from elbowroom.offload_activations.tiers.extents import Extents
from elbowroom.offload_activations.tiers.pinned import PinnedTier
from elbowroom.offload_activations.tiers.staged import StagedRoute

POISON = 255


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.queued, self.done = gpu, deque(), 0, 0

    def run(self, kernel):
        self.queue.append(kernel)
        self.queued += 1

    def record_event(self):
        return self, self.queued

    def wait_event(self, event):
        if self.gpu.heeds():
            self.run(lambda: event[0].advance(event[1]))

    def wait_stream(self, stream):
        if self.gpu.heeds():
            count = stream.queued
            self.run(lambda: stream.advance(count))

    def synchronize(self):
        if self.gpu.heeds():
            self.advance(self.queued)

    def advance(self, count):
        while self.done < count:
            self.done += 1
            self.queue.popleft()()


class SimulatedGpu:
    def __init__(self, ignored=None):
        self.ignored, self.waits, self.host_bytes = ignored, set(), 0
        self.streams, self.users, self.freed = [], {}, []
        self.compute = [self.new_stream(), self.new_stream()]
        self.current = self.compute[0]

    def heeds(self):
        """Each wait is known by its line in the source."""
        frame = sys._getframe(2)
        line = frame.f_code.co_qualname, frame.f_lineno
        self.waits.add(line)
        return line != self.ignored

    def current_stream(self):
        return self.current

    def new_stream(self):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def host_memory(self, size):
        self.host_bytes += size
        return torch.full((size,), POISON, dtype=torch.uint8)

    def device_memory(self, size):
        tensor, home = torch.zeros(size, dtype=torch.uint8), self.current
        memory, users = tensor.detach(), []  # queued work sees the memory, and does not keep the tensor alive
        self.users[memory.data_ptr()] = users
        home.run(lambda: memory.fill_(POISON))  # its last owner's work

        def reuse():
            for stream, count in [user.record_event() for user in users]:
                home.run(lambda stream=stream, count=count: stream.advance(count))
            home.run(lambda: memory.fill_(POISON))
            self.freed.append(memory)

        weakref.finalize(tensor, reuse)
        return tensor

    def copy(self, pairs, stream):
        for target, source in pairs:
            stream.run(partial(target.detach().copy_, source.detach()))

    def record_stream(self, tensor, stream):
        if self.heeds():
            self.users[tensor.data_ptr()].append(stream)


def gpu_tier(gpu, folder, host_budget, background):
    """The disk's jobs run in the caller's thread, so that the seed alone decides the order."""
    return PinnedTier(gpu, host_budget, DiskTier(StagedRoute(gpu), folder, background=False), background)


def is_right(seed, folder, ignored=None):
    """Store, fetch, use and drop tensors in a random order, on two streams. Also gives the device."""
    rng, gpu = random.Random(seed), SimulatedGpu(ignored)
    tier = gpu_tier(gpu, folder, 2**15, background=seed % 5 > 0)
    stored, arriving, seen = [], [], []

    def check(memory, value):
        seen.append(memory.eq(value).all())

    for step in range(40):
        gpu.current, action = rng.choice(gpu.compute), rng.random()
        if action < 0.35:
            payload = gpu.device_memory(rng.randint(1, 12_000))
            gpu.current.run(partial(payload.detach().fill_, step))
            maker, gpu.current = gpu.current, rng.choice(gpu.compute)
            stored.append((tier.store(payload, {maker}), step))
            del payload
        elif action < 0.65 and stored:
            copy, value = stored.pop(rng.randrange(len(stored)))
            copy.finish()
            arriving.append((copy, copy.fetch(), value))
            del copy
        elif action < 0.9 and arriving:
            copy, fetch, value = arriving.pop(0)
            if rng.random() < 0.7:
                payload = fetch.finish()
                gpu.current.run(partial(check, payload.detach(), value))
                del payload
            else:
                fetch.abandon()
            copy.discard()
            del copy, fetch
        else:
            stream = rng.choice(gpu.streams)
            stream.advance(stream.queued)
    for stream in rng.sample(gpu.streams, len(gpu.streams)):
        stream.advance(stream.queued)
    # Poison that is gone again is a copy into memory that had a new owner.
    return all(seen) and all(memory.eq(POISON).all() for memory in gpu.freed), gpu


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(staged, "_STAGING_BYTES", 3 * 4096)


def test_no_order_of_work_breaks_the_tiers_and_every_wait_is_needed(tmp_path):
    waits = set()
    for seed in range(60):
        right, gpu = is_right(seed, tmp_path)
        assert right, seed
        assert gpu.host_bytes <= 2**15 + staged._STAGING_BYTES
        waits |= gpu.waits
    assert len(waits) == 9
    for wait in waits:
        assert not all(is_right(seed, tmp_path, wait)[0] for seed in range(200)), wait


@pytest.mark.parametrize("slabs", [0, 1])
def test_pinned_memory_that_runs_out_leads_to_disk(tmp_path, slabs):
    def host_memory(size):
        if next(granted, None) is None:
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(size, dtype=torch.uint8)

    gpu, granted = SimulatedGpu(), iter(range(slabs))
    gpu.host_memory = host_memory
    tier = gpu_tier(gpu, tmp_path, 2**15, background=False)
    copy = tier.store(torch.full((5000,), 7, dtype=torch.uint8), ())
    copy.finish()
    assert copy.fetch().finish().tolist() == [7] * 5000
    assert tier.pool.allocate(512) == ([(0, 512)] if slabs else None)


def test_joined_streams_see_each_others_work(tmp_path):
    gpu, order = SimulatedGpu(), []
    tier, (current, other) = gpu_tier(gpu, tmp_path, 0, background=True), gpu.compute
    for stream, name in ((other, "written"), (current, "gathered"), (other, "reused")):
        stream.run(partial(order.append, name))
        tier.join({other})
    other.synchronize()
    assert order == ["written", "gathered", "reused"]


@pytest.mark.parametrize("seed", range(5))
def test_extents_never_overlap_and_grow_only_when_full(seed):
    rng, extents, live, most = random.Random(seed), Extents(), [], 0
    for _ in range(300):
        if live and rng.random() < 0.5:
            extents.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(extents.allocate(size := rng.randint(1, 30)))
            assert sum(length for _, length in live[-1]) == size
        places = [place for taken in live for start, length in taken for place in range(start, start + length)]
        most = max(most, len(places))
        assert (len(set(places)), extents.end) == (len(places), most)
