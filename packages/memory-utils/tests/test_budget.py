"""`memory_budget`, `track_memory` and `available_memory`."""

import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from elbowroom.memory_utils import available_memory, memory_budget, should_reduce_batch_size, track_memory
from elbowroom.memory_utils.budget.limits import CudaLimit
from elbowroom.memory_utils.usage import cgroups, gauges

MIB = 2**20


def block(size, device, make=torch.ones):
    return make(int(size * MIB), dtype=torch.uint8, device=device)


def test_it_raises_and_then_restores(device, room):
    with room(200):
        assert 150 * MIB < available_memory(device) <= 210 * MIB
        block(150, device)
        with pytest.raises(RuntimeError) as failure, room(100):
            block(150, device)
        with room(9999), pytest.raises(RuntimeError):  # The smaller budget applies.
            block(250, device)
        block(150, device)
    block(250, device)
    assert should_reduce_batch_size(failure.value)
    assert "`memory_budget` of" in failure.value.__notes__[0]


@pytest.mark.parametrize("make", [torch.ones, torch.empty])
@pytest.mark.parametrize("size", [0.05, 1, 16])
def test_the_total_counts_written_or_not(device, room, size, make):
    blocks = []
    with room(128), pytest.raises(RuntimeError, match="memory"):
        blocks.extend(block(size, device, make) for _ in range(int(512 / size)))
    assert 96 <= len(blocks) * size <= 136


def test_threads_start_when_it_is_full_and_are_held_to_it(device, room):
    with room(64):
        blocks = []
        with pytest.raises(RuntimeError, match="memory"):
            blocks.extend(block(1, device) for _ in range(200))
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(time.sleep, [0.02] * 16))
            assert should_reduce_batch_size(pool.submit(block, 32, device).exception())


def test_a_budget_that_is_spent_already_is_refused(device):
    kept = block(4, device)
    with (
        pytest.raises(ValueError, match=r"already, which is over the budget of 1.00 MiB"),
        memory_budget("1MiB", device),
    ):
        kept.zero_()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("compiler", ["", "/nowhere/cc"])
def test_a_fresh_process_survives_its_first_threads(compiler):
    code = """
import resource, psutil, torch
from elbowroom.memory_utils import *
torch.set_num_threads(12)
before = resource.getrlimit(resource.RLIMIT_DATA)
with memory_budget(psutil.Process().memory_info().rss + 72 * 2**20, "cpu"):
    print(find_max_batch_size(lambda size: torch.ones(size, 2**22).exp_(), 8))
assert resource.getrlimit(resource.RLIMIT_DATA) == before
torch.ones(2**26)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"CC": compiler}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.strip()) in [(0, "3"), (0, "4")], done.stderr
    assert not compiler or "falls back to RLIMIT_DATA" in done.stderr


def test_a_gpus_share_is_set_and_put_back(monkeypatch):
    shares = [0.5]
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: shares[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: shares.append(share))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10, 1000))
    limit = CudaLimit(torch.device("cuda", 0))
    for size in (250, 2000, None):
        limit.set(size)
    assert shares == [0.5, 0.25, 0.5, 0.5]


@pytest.mark.parametrize("is_sampled", [False, True])
def test_peaks_of_a_block_and_its_phases(device, monkeypatch, is_sampled):
    if is_sampled:
        monkeypatch.setattr(gauges.KernelGauge, "read", lambda _: {}["VmHWM"])

    def take(size):
        """Allocate `size` MiB. On the host this avoids malloc, which may keep freed memory."""
        if device == "cuda":
            return block(size, device)
        return torch.frombuffer(mmap.mmap(-1, size * MIB), dtype=torch.uint8).fill_(1)

    def spike(size):
        kept = take(size)
        time.sleep(0.05 * is_sampled)
        del kept

    def sizes(report):
        usage = report.device or report.host
        return pytest.approx([(usage.peak - usage.start) / MIB, (usage.current - usage.start) / MIB], abs=16)

    spike(400)
    with track_memory(device) as total:
        with total.phase("forward") as forward, forward.phase("inner"):
            spike(200)
        assert sizes(total) == [200, 0]
        for size in (100, 50):
            with total.phase("backward"), track_memory(device):
                spike(size)
        kept = take(64)
    del kept
    assert [sizes(total), sizes(forward), sizes(total.phases["backward"])] == [[200, 64], [200, 0], [100, 0]]
    lines = str(total).splitlines()
    assert [line[:10].rstrip() for line in lines] == ["", "total", "  forward", "    inner", "  backward"]
    assert "host peak" in lines[0]


@pytest.mark.parametrize(
    ("groups", "mount", "files", "expected"),
    [
        (
            "0::/a/b",
            "/ {} rw - cgroup2 cgroup2 rw",
            {"a/b/memory.max": "max", "a/memory.max": 900, "a/memory.current": 500, "a/memory.stat": "inactive_file 7"},
            [407],
        ),
        ("0::/", "/ {} rw - cgroup2 none rw", {"memory.max": 100, "memory.current": 120}, [0]),
        ("0::/../other", "/ {} rw - cgroup2 none rw", {"memory.max": 100, "memory.current": 20}, [80]),
        (
            "5:cpu:/x\n4:memory:/docker/1\n0::/",
            "/docker/1 {} rw master:4 - cgroup cgroup rw,memory",
            {"memory.limit_in_bytes": 800, "memory.usage_in_bytes": 300, "memory.stat": "total_active_file 5"},
            [505],
        ),
        ("4:memory:/gone", "/ {} rw - cgroup cgroup rw,cpu", {"memory.limit_in_bytes": 1}, []),
    ],
)
def test_container_limits(tmp_path, groups, mount, files, expected):
    for name, text in files.items():
        (path := tmp_path / "a mount" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text("30 20 0:25 " + mount.format(rf"{tmp_path}/a\040mount"))
    assert list(cgroups.headrooms(tmp_path)) == expected


def test_the_least_room_counts(monkeypatch):
    assert 0 < available_memory() <= psutil.virtual_memory().total
    monkeypatch.setattr(cgroups, "headrooms", lambda: [2**62, 12345])
    assert available_memory() == 12345
    with pytest.raises(ValueError, match="no device cuda:99"):
        available_memory("cuda:99")


@pytest.mark.skipif(sys.platform != "linux", reason="a CPU's budget needs it")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_starts_with_no_budget():
    budget, status = psutil.Process().memory_info().rss + 2**26, 1
    with memory_budget(budget, "cpu"):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            with pytest.raises(RuntimeError, match="memory"):
                torch.empty(budget, dtype=torch.uint8)
            return
        try:
            torch.empty(budget, dtype=torch.uint8)
            status = 0
        finally:
            os._exit(status)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_dropping_library_pages_lowers_rss_and_the_libraries_still_work():
    code = """
import psutil, torch
from elbowroom.memory_utils.release import drop_library_pages
before = psutil.Process().memory_info().rss
drop_library_pages()
print(int(torch.ones(8, 8).mm(torch.ones(8, 8)).sum()), before - psutil.Process().memory_info().rss)
"""
    product, freed = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert (product, freed > 2**24) == (512, True)
