"""Tiny models, and budgets that make them stream."""

import re

import pytest
import torch

from elbowroom.offload_weights import stream_weights


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "hub: downloads SmolLM2-135M-Instruct")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def same():
    return lambda got, expected: torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def smallest():
    """The budget that a refusal names."""

    def find(start, *arguments, **options):
        with pytest.raises(ValueError, match="too small") as refusal:
            start(*arguments, budget=0, **options)
        return int(re.search(r"smallest that works is (\d+) bytes", str(refusal.value))[1])

    return find


@pytest.fixture
def stream(smallest):
    def start(model, **options):
        handle = stream_weights(model, budget=smallest(stream_weights, model, **options), **options)
        assert handle.stats.streamed_bytes
        return handle

    return start


@pytest.fixture
def make_model():
    def make(architecture="llama", **options):
        import transformers

        torch.manual_seed(0)
        shape = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(architecture, pad_token_id=0, **shape | options)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return make
