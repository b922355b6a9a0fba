"""A manager that offloads all it can, a look at its file, and tiny models."""

import os
from pathlib import Path

import pytest
import torch

from elbowroom.offload_activations import OffloadActivations


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("filterwarnings", "ignore:.*is RAM-backed")  # pytest's own folder may be


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def eager(tmp_path):
    return OffloadActivations(device_budget=0, offload_dir=tmp_path)


@pytest.fixture
def same():
    return lambda got, expected: torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def chain():
    """Saves `length` tensors of `x`'s size, each held by the graph alone."""

    def loss(x, length=8):
        for _ in range(length):
            x = (x * 1.25).sin()
        return x.sum()

    return loss


@pytest.fixture
def open_files(tmp_path):
    """This process's descriptors for files in `tmp_path`, which have no names there."""
    if not Path("/proc/self/fd").exists():
        pytest.skip("reads /proc")
    return lambda: [int(p.name) for p in Path("/proc/self/fd").iterdir() if str(tmp_path) in os.path.realpath(p)]


@pytest.fixture
def make_model():
    def make(architecture="llama", **options):
        import transformers

        torch.manual_seed(0)
        shape = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(architecture, **shape | options)
        return transformers.AutoModelForCausalLM.from_config(config).train()

    return make
