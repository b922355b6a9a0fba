"""Any module behaves as it does when it is resident."""

import copy
import errno
import gc
import io
import logging
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from elbowroom.offload_weights import cpu_offload, disk_offload, offload_state_dict, stream_weights, streaming_handle
from elbowroom.offload_weights.tiers import stores

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def stack(width=32, depth=5):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(40, 16), nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(4, 4, 9, padding=4).to(memory_format=torch.channels_last)
        self.rnn, self.attention = nn.GRU(16, 16), nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
        self.experts, self.scale = nn.Parameter(torch.randn(4, 16, 16)), nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids, shift):
        hidden = self.table(ids) + shift
        hidden = self.attention(self.rnn(hidden)[0])
        hidden = self.norm(self.conv(hidden.reshape(-1, 4, 2, 2))).reshape(hidden.shape)
        for expert in ids[0] % 4:
            hidden = (hidden @ self.experts[expert]).tanh()
        return F.linear(hidden, self.table.weight) * self.scale + self.head(hidden)


@pytest.mark.parametrize("mode", MODES)
def test_a_mixed_module(stream, same, device, mode):
    model = Mixed().to(device)
    resident = copy.deepcopy(model).requires_grad_(False)
    stream(model)
    for _ in range(3):
        ids, shift = torch.randint(40, (3, 5), device=device), torch.randn(16, device=device, requires_grad=True)
        with MODES[mode]():
            same(got := model(ids, shift), expected := resident(ids, shift))
        if mode == "grad":
            same(torch.autograd.grad(got.sum(), shift), torch.autograd.grad(expected.sum(), shift))
    assert model.head.weight is model.table.weight
    same(model.state_dict(), resident.state_dict())  # with the statistics that it has gathered


VIEWS = [
    lambda w, r: w.transpose(0, -1),
    lambda w, r: w[r.randrange(len(w))] if w.ndim > 1 and len(w) else w,
    lambda w, r: w[r.randrange(len(w) + 1) :],
    lambda w, r: w[..., :: r.randint(1, 3)],
    lambda w, r: w.reshape(-1),
    lambda w, r: w[None].expand(2, *w.shape),
    lambda w, r: r.choice(w.chunk(3, -1)),
    lambda w, r: w.detach().data.contiguous(),
    lambda w, r: w.to(torch.float64),
    lambda w, r: w.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[w.itemsize]).view(w.dtype),
]
USES = [
    torch.clone,
    torch.zeros_like,
    lambda w: w.sum(-1),
    lambda w: torch.cat([w, w.new_ones(w.shape)]),
    lambda w: w[torch.arange(len(w)).flip(0)],
    lambda w: F.dropout(w, training=False).type_as(w),
    lambda w: torch.tensor(w.tolist()),
    lambda w: pickle.loads(pickle.dumps(w)).cpu(),  # Only a parameter is pickled on its own device.
    lambda w: torch.empty(w.shape, dtype=w.dtype, device=w.device).copy_(w),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.filterwarnings("ignore:An operation takes")
def test_random_views_uses_and_edits(stream, same, device, seed, mode):
    rng, dtype = random.Random(seed), [torch.float32, torch.bfloat16][seed % 2]
    shapes = [[rng.randint(1, 14) for _ in range(rng.randint(1, 3))] for _ in range(3)] + [[9, 10, 13]] * 3
    values = [
        torch.randn(shape, dtype=dtype, device=device).transpose(0, rng.randrange(len(shape))) for shape in shapes
    ]
    model = nn.ModuleList(nn.ParameterList([tensor.clone()]) for tensor in values)
    stream(model)
    results = []
    for _ in range(60):
        index, steps, use = rng.randrange(6), rng.choices(VIEWS, k=rng.randrange(4)), rng.choice(USES)
        way, is_edit = rng.random(), rng.random() < 0.3
        for weight in (model[index][0], values[index]):
            view_rng = random.Random(way)
            with MODES[mode]():
                for step in steps:
                    weight = step(weight, view_rng)
                if is_edit and 0 not in weight.stride():
                    assert weight.add_(1) is weight
                results.append((use(weight).clone(), weight.shape))
    same(results[::2], results[1::2])
    same([tensor[0] for tensor in model], values)


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "autocast", "cast"])
def test_backward_holds_no_weight_and_brings_them_again(same, device, how):
    model, x = stack(256, 8).to(device), torch.randn(2, 256, device=device, requires_grad=True)

    def gradient():
        saved = []
        with (
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
            ),
            torch.autocast(device, torch.bfloat16, enabled=how == "autocast"),
        ):
            hidden = x
            for block in model:
                if how == "cast":
                    hidden = F.linear(hidden.double(), block[0].weight.double())
                elif how in ("checkpoint", "reentrant"):
                    hidden = checkpoint(block, hidden, use_reentrant=how == "reentrant")
                else:
                    hidden = block(hidden)
        x.grad = None
        hidden.sum().backward()
        return x.grad, sum(tensor.nbytes for tensor in saved if not hasattr(tensor, "is_streamed"))

    model.requires_grad_(False)
    expected, _ = gradient()
    stats = stream_weights(model, budget="1.1MiB").stats
    got, held = gradient()
    same(got, expected)
    assert held < 2**16
    assert stats.loaded_bytes >= 15 * 2**18
    assert stats.peak_bytes <= stats.budget_bytes


def test_double_backward(stream, same):
    model, x = stack().requires_grad_(False), torch.randn(2, 32, requires_grad=True)

    def second():
        return torch.autograd.grad(torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(), x)

    expected = second()
    stream(model)
    same(second(), expected)


def test_all_are_frozen_until_it_is_removed(stream, same, caplog):
    model, x = stack(), torch.randn(2, 32)
    before, optimiser, parameters = model(x), torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    with caplog.at_level(logging.WARNING), stream(model) as handle:
        assert not model(x).requires_grad
        assert streaming_handle(nn.Sequential(model)) is handle
        with pytest.raises(ValueError, match="streamed already"):
            stream_weights(model, budget="1GiB")
    assert "all are frozen" in caplog.text
    assert streaming_handle(model) is None
    assert all(type(a) is nn.Parameter and a is b for a, b in zip(model.parameters(), parameters, strict=True))
    same(after := model(x), before)
    after.sum().backward()
    optimiser.step()
    assert not torch.equal(model(x), before)


def test_trainable_parameters_stay_and_weights_stay_frozen_beside_later_ones(stream):
    model = stack().requires_grad_(False)
    model[1].requires_grad_()
    stream(model)
    assert [type(block[0].weight) is nn.Parameter for block in model] == [False, True, False, False, False]
    with pytest.warns(RuntimeWarning, match="become resident"):
        model[2].requires_grad_()
    model(torch.randn(32)).sum().backward()
    assert [block[0].weight.grad is not None for block in model] == [False, True, True, False, False]

    with stream(model := stack()):
        model.append(nn.Linear(32, 1))
    assert [name for name, tensor in model.named_parameters() if tensor.requires_grad] == ["5.weight", "5.bias"]


def test_state_moves_in_and_out(stream, same, device):
    model, other, x = stack().to(device), stack().to(device), torch.randn(2, 32, device=device)
    handle, old = stream(model), copy.deepcopy(model)
    model(x)
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(other.state_dict())
    same(model.to(device).float()(x), other(x))
    file.seek(0)
    # A whole state dict would not fit on the device, so it is pickled from the host.
    same(torch.load(file, weights_only=True), {name: tensor.cpu() for name, tensor in old.state_dict().items()})
    model[0][0].weight.data = other[0][0].weight.data = torch.eye(32, device=device)
    model[1][0].weight.data += 1
    other[1][0].weight.data += 1
    same(pickle.loads(pickle.dumps(model))(x), other(x))
    earlier = model.state_dict()
    handle.remove()
    same(model(x), other(x))
    same(earlier, other.state_dict())


@pytest.mark.filterwarnings("ignore:An operation takes")
def test_a_cast_of_the_model_is_streamed_too(stream, same):
    model, x = stack(), torch.randn(2, 32, dtype=torch.float64)
    expected = copy.deepcopy(model).double()(x)
    stream(model)
    same(model.double()(x), expected)
    assert model[0][0].weight.is_streamed


def test_edits_use_their_space_again(stream):
    handle = stream(model := stack())
    for _ in range(50):
        model.load_state_dict(model.state_dict())
        model(torch.randn(32))
    assert handle._window.store._end <= 2 * handle.stats.streamed_bytes


def test_parameters_that_share_memory_still_do(stream, same):
    model = stack().requires_grad_(False)
    model[1][0].weight.data = model[0][0].weight.data
    model[3][0].weight.data = model[2][0].weight.data[:, :].flip(0)
    model[3][0].bias.data = model[3][0].weight.data[0]
    with stream(model):
        model[0][0].weight.zero_()
        model[3][0].bias.zero_()
        same(model[1][0].weight, torch.zeros(32, 32))
        same(model[3][0].weight[0], torch.zeros(32))
    assert model[0][0].weight.data_ptr() == model[1][0].weight.data_ptr()


def test_an_address_is_good_until_the_module_returns(stream, same):
    import ctypes

    class Raw(nn.Sequential):
        def forward(self, x):
            addresses = [block[0].weight.detach().data_ptr() for block in self]
            super().forward(x)
            return [ctypes.c_float.from_address(address).value for address in addresses]

    model = Raw(*stack(depth=9))
    expected = model(torch.randn(32))
    stream(model)
    assert model(torch.randn(32)) == expected
    with pytest.raises(ValueError, match="read-only"):
        model[0][0].weight.numpy()[0] = 0


def test_what_cannot_work_says_so(stream):
    stream(model := stack())
    weight, plain = model[0][0].weight, nn.Parameter(torch.zeros(32, 32))
    with pytest.raises(NotImplementedError, match="`t_` would change"):
        weight.t_()
    with pytest.raises(RuntimeError, match=r"0\.0\.weight is streamed to cpu, and cannot move"):
        weight.data = torch.empty(32, 32, device="meta")
    plain.data = weight.data
    with pytest.raises(RuntimeError, match=r"Assign `weight.clone\(\)`"):
        plain.sum()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "lots"}, "`budget` must be"),
        ({"device": "meta"}, "not to meta"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        stream_weights(stack(), **{"budget": "1GiB"} | options)


def test_the_smallest_budget_is_exact(smallest):
    budget = smallest(stream_weights, model := stack())
    with pytest.raises(ValueError, match="too small"):
        stream_weights(model, budget=budget - 1)
    stats = stream_weights(model, budget=budget).stats
    model(torch.randn(2, 32))
    assert stats.peak_bytes == budget == 32 * 32 * 4 + 512


def test_a_full_disk_changes_nothing(stream, same, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, x = stack(), torch.randn(32)
    expected = model(x)
    with monkeypatch.context() as patch:
        patch.setattr(stores, "write_all", full)
        with pytest.raises(OSError, match="could not be stored: No space"):
            stream(model)
    assert all(type(tensor) is nn.Parameter and tensor.requires_grad for tensor in model.parameters())
    stream(model)
    monkeypatch.setattr(stores, "write_all", full)
    with pytest.raises(OSError, match="No space"):
        model[0][0].weight.zero_()
    same(model(x), expected)


def test_an_exception_in_forward_and_threads(stream, same, device):
    model, inputs = stack().to(device), torch.randn(24, 2, 32, device=device)
    expected = [model(x) for x in inputs]
    stats = stream(model).stats
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(inputs[0, :, :5])
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(model, inputs)), expected)
    assert stats.peak_bytes <= stats.budget_bytes


def test_a_lookup_reads_only_its_rows(same, device):
    model, ids = nn.Embedding(5000, 512).to(device), torch.tensor([[4999, 3, 3], [2500, 0, 3]], device=device)
    expected = model(ids)
    stats = stream_weights(model, budget=0).stats
    same(model(ids), expected)
    assert stats.loaded_bytes == 4 * 512 * 4
    assert model(ids[:0]).shape == (0, 3, 512)
    for index in (-1, 5000):
        with pytest.raises(IndexError, match="5000 rows"):
            model(torch.tensor([index], device=device))
    with pytest.warns(RuntimeWarning, match="An operation takes 10,240,000 bytes"):
        assert F.linear(expected, model.weight).argmax(-1).equal(ids)


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads /proc")  # noqa: PTH110
def test_memory_really_falls_and_nothing_is_left_on_disk(tmp_path):
    def resident():
        with open("/proc/self/statm") as file:  # noqa: PTH123
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model, x, peaks = stack(1024, 40), torch.randn(2, 1024, requires_grad=True), []
    torch.autograd.grad(model(x).sum(), x)
    gc.collect()
    before = resident()
    stream_weights(model, budget="20MiB", offload_dir=tmp_path)
    model[-1].register_forward_hook(lambda *_: peaks.append(resident()))
    x.register_hook(lambda _: peaks.append(resident()))
    model(x).sum().backward()
    assert before - max(peaks) > (160 - 20 - 12) * 2**20
    assert not list(tmp_path.iterdir())


def test_two_models_in_one_folder_each_run_their_own(same, tmp_path, device):
    models, x = [stack(256, 9), stack(256, 9)], torch.randn(2, 256)
    expected = [copy.deepcopy(model).to(device)(x.to(device)).cpu() for model in models]
    for model in models:
        assert disk_offload(model, tmp_path, execution_device=device) is model
    same([model(x) for model in models], expected)
    assert streaming_handle(models[0]).stats.streamed_bytes

    with (tmp_path / "8.0.weight.dat").open("r+b") as file:  # as accelerate writes
        file.write(bytes(8))
    with pytest.raises(RuntimeError, match=r"8\.0\.weight\.dat was written to"):
        models[1](x)
    same(models[0](x), expected[0])


@pytest.mark.parametrize("place", ["folder", "state_dict"])
def test_a_meta_model_takes_stored_weights(same, smallest, tmp_path, place):
    resident, inputs = Mixed().requires_grad_(False), (torch.randint(40, (3, 5)), 0.0)
    state = {name: tensor for name, tensor in resident.state_dict().items() if name != "table.weight"}

    def load(tensors, folder, budget=None):
        with torch.device("meta"):
            model = Mixed()
        offload_state_dict(folder, tensors)
        if place == "folder":
            return disk_offload(model, folder, budget=budget)
        return cpu_offload(model, state_dict=tensors, budget=budget)

    for budget in (None, smallest(load, state, tmp_path / "whole")):
        model = load(state, tmp_path / "whole", budget)
        same(model.state_dict(), resident.state_dict())
        assert model.conv.weight.stride() == resident.conv.weight.stride()
        same(model.eval()(*inputs), resident.eval()(*inputs))
    with pytest.raises(ValueError, match=r"scale is float32 \[\] in the model, and has the shape \[2\]"):
        load(state | {"scale": torch.ones(2)}, tmp_path / "misshapen")
    del state["experts"]
    with pytest.raises(ValueError, match="needs experts"):
        load(state, tmp_path / "short")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_host_model_streams_to_a_gpu_within_its_budget(same, tmp_path, on_disk):
    model, x = stack(2048, 12), torch.randn(64, 2048, device="cuda")
    with torch.no_grad():
        expected, before = copy.deepcopy(model).cuda()(x), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with stream_weights(model, budget="70MiB", device="cuda", offload_dir=tmp_path if on_disk else None):
        same([model(x) for _ in range(3)], [expected] * 3)
        assert torch.cuda.max_memory_allocated() - before < 80 * 2**20
    assert {tensor.device.type for tensor in model.parameters()} == {"cpu"}


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_model_runs(stream, same):
    model, x = stack().requires_grad_(False), torch.randn(2, 32, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), x)
    stream(model)
    same(torch.autograd.grad(torch.compile(model, backend="aot_eager")(x).sum(), x), expected)


def test_ties_are_stored_once(stream, tmp_path):
    stream(model := Mixed())
    torch.save(model.state_dict(), tmp_path / "state.pt")
    for state in (torch.load(tmp_path / "state.pt"), copy.deepcopy(model.state_dict())):
        assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()
    disk_offload(Mixed(), tmp_path)
    assert (tmp_path / "head.weight.dat").samefile(tmp_path / "table.weight.dat")


def test_the_handle_outlives_a_wrapper(stream):
    stream(nn.Sequential(model := stack()))
    gc.collect()
    streaming_handle(model).remove()
    assert all(type(tensor) is nn.Parameter for tensor in model.parameters())


def test_statistics_that_are_parameters_update(stream, same):
    model, x = nn.Sequential(*(nn.BatchNorm1d(512, affine=False) for _ in range(6))), torch.randn(4, 512)
    for norm in model:
        norm.running_mean, norm.running_var = nn.Parameter(norm.running_mean), nn.Parameter(norm.running_var)
    resident = copy.deepcopy(model.requires_grad_(False))
    stream(model)
    same([model(x), model.state_dict()], [resident(x), resident.state_dict()])
