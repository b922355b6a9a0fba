"""After each failure, the same manager's next step works."""

import errno
import os
import pickle
import signal

import pytest
import torch

from elbowroom.offload_activations import OffloadActivations


@pytest.fixture
def x(device):
    return torch.randn(4096, device=device, requires_grad=True)


@pytest.fixture(params=[True, False], ids=["background", "blocking"])
def manager(request, tmp_path, chain, same, x):
    manager = OffloadActivations(use_streams=request.param, device_budget=40_000, host_budget=0, offload_dir=tmp_path)
    yield manager
    manager.stats.reset()
    with manager:
        loss = chain(x)
    same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x), x))
    assert manager.stats.offloaded_tensors == 6


def failing(function, code, after):
    calls = iter(range(after))

    def call(*arguments):
        if next(calls, None) is None:
            raise OSError(code, os.strerror(code))
        return function(*arguments)

    return call


@pytest.mark.parametrize("after", [0, 3])
def test_on_a_full_disk_the_rest_stays_in_memory(manager, chain, same, x, tmp_path, after):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning) as seen:  # noqa: PT031
        patch.setattr(os, "pwrite", failing(os.pwrite, errno.ENOSPC, after))
        with manager:
            loss = chain(x, 12)
        same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 12), x))
    (message,) = [str(warning.message) for warning in seen if "stay in memory" in str(warning.message)]
    assert f"No space left on device: '{tmp_path}'" in message


def test_a_failed_read_is_an_error_and_backward_may_try_again(manager, chain, same, x):
    with manager:
        loss = chain(x, 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", failing(os.preadv, errno.EIO, 0))
        with pytest.raises(RuntimeError, match=r"could not be read back: .*Input/output error"):
            torch.autograd.grad(loss, x, retain_graph=True)
    same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x, 12), x))


def test_a_file_that_was_cut_short(manager, chain, x):
    read = os.preadv
    with pytest.MonkeyPatch.context() as patch:
        # At each read, as a write that is still under way would make the file long again.
        patch.setattr(os, "preadv", lambda file, *rest: os.ftruncate(file, 4096) or read(file, *rest))
        with manager:
            loss = chain(x)
        with pytest.raises(RuntimeError, match="the file ends early"):
            loss.backward()


def test_short_reads_and_writes_are_carried_on(manager, chain, same, x):
    write, read = os.pwrite, os.preadv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", lambda file, data, offset: write(file, data[:4096], offset))
        patch.setattr(os, "preadv", lambda file, buffers, offset: read(file, [buffers[0][:4096]], offset))
        with manager:
            loss = chain(x)
        same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x), x))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_in_forward(manager, chain, x, error):
    def forward():
        with manager:
            raise error(chain(x))

    with pytest.raises(error):
        forward()
    before = manager.stats.kept_tensors
    chain(x)
    assert manager.stats.kept_tensors == before


def test_a_manager_pickles(manager, chain, x):
    with manager:
        chain(x)
    with pickle.loads(pickle.dumps(manager)) as clone:
        chain(x)
    assert clone.stats.offloaded_tensors > manager.stats.offloaded_tensors


@pytest.mark.parametrize(
    "options",
    [
        *({"device_budget": value} for value in (-1, "2 parsecs", "", True, float("nan"))),
        *({"host_budget": "lots"}, {"min_offload_size": None}, {"max_fwd_stash_size": -1}, {"offload_dir": __file__}),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        OffloadActivations(**options)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_inside_the_context_has_a_file_of_its_own(eager, chain, same):
    x = torch.randn(1000, requires_grad=True)
    with eager:
        loss = chain(x)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            try:
                del loss  # its space in the file is now free, as the child sees it
                chain(x * 3, 16)
            finally:
                os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    same(torch.autograd.grad(loss, x), torch.autograd.grad(chain(x), x))
