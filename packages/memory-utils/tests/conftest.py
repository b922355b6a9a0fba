"""Budgets that make allocations really fail."""

import sys
from contextlib import suppress

import psutil
import pytest
import torch

from elbowroom.memory_utils import clear_device_cache, memory_budget


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if not (torch.cuda.is_available() if request.param == "cuda" else sys.platform == "linux"):
        pytest.skip("needs a GPU, or Linux")
    return request.param


@pytest.fixture
def held(device):
    def measure():
        clear_device_cache(garbage_collection=True)
        return torch.cuda.memory_reserved() if device == "cuda" else psutil.Process().memory_info().rss

    return measure


@pytest.fixture
def room(device, held):
    """A budget that leaves this many MiB."""
    fillers = []
    if device == "cuda":
        # A tensor that outlived its test keeps its whole segment reserved. The free part would be extra room.
        with memory_budget(held(), device):
            for size in (2**28, 2**24, 2**21):
                with suppress(torch.OutOfMemoryError):
                    while True:
                        fillers.append(torch.empty(size, dtype=torch.uint8, device=device))
    yield lambda size: memory_budget(held() + size * 2**20, device)
    fillers.clear()


@pytest.fixture
def quick(monkeypatch):
    """For tests with many tries, of which none needs its garbage collected."""
    monkeypatch.setattr("gc.collect", lambda: 0)
