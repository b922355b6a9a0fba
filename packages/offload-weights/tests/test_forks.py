"""A fork keeps the values that its streamed weights had, whatever either process then does to its own."""

import multiprocessing
import os

import pytest
import torch

from elbowroom.offload_weights import stream_weights

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


@torch.no_grad()
def test_edits_stay_in_their_own_process(tmp_path):
    def edit(amount):
        for _ in range(3):  # so that freed places would be used again
            for weight in model.parameters():
                weight.add_(amount)

    def values():
        return [set(weight.flatten().tolist()) for weight in model.parameters()]

    def in_child():
        assert parent_has_edited.wait(60)
        assert values() == [{1}] * 6
        edit(10)
        assert values() == [{31}] * 6

    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(6))).requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(1)
    context = multiprocessing.get_context("fork")
    with stream_weights(model, budget="40KiB", offload_dir=tmp_path) as handle:
        assert handle.stats.streamed_bytes
        parent_has_edited = context.Event()
        (child := context.Process(target=in_child)).start()
        edit(1)
        parent_has_edited.set()
        child.join()
        assert (child.exitcode, values()) == (0, [{4}] * 6)
