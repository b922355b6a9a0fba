"""Bit for bit against plain autograd: random graphs, odd tensors, and odd orders of forward and backward."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from elbowroom.offload_activations import NoOpManager, OffloadActivations

PLAIN = contextlib.nullcontext()
SIDE = 48
# Each takes two square matrices and a weight, and gives another.
STEPS = [
    lambda a, b, w: (a * b).tanh(),
    lambda a, b, w: (a @ b.T).sin(),
    lambda a, b, w: F.linear(a, w).softmax(1),
    lambda a, b, w: F.layer_norm(a.T, (SIDE,), w[0]),
    lambda a, b, w: F.dropout(a + b, 0.3),
    lambda a, b, w: (a + 1).relu_() * b[:, :1],
    lambda a, b, w: (a + b)[3].expand(SIDE, -1) * a,
    lambda a, b, w: torch.mul(*torch.cat([a, b], 1).chunk(2, 1)),
    lambda a, b, w: F.pad(a, (3, 4))[:, 1:-6].sin(),
    lambda a, b, w: a.repeat(3, 3)[1::3, ::3].cos(),
    lambda a, b, w: (a.bfloat16().sigmoid() * b.half().float()).double().sin().float(),
    lambda a, b, w: (torch.complex(a, b).conj() * torch.complex(b, a)).imag,
    lambda a, b, w: torch.complex(a, b).conj().imag * b,
    lambda a, b, w: torch.complex(a.double(), b.double()).repeat(1, 4)[:, ::4].sin().real.float().tanh(),
    lambda a, b, w: a.gather(1, b.argsort(1)) * 1 if a.is_cpu else a.where(b > 0, b),
    lambda a, b, w: F.pad(a, (0, 1)).unfold(1, 2, 1).sin().sum(2),
    lambda a, b, w: F.rrelu(a - b, training=True),
    lambda a, b, w: F.batch_norm(a, a.new_zeros(SIDE), a.new_ones(SIDE), training=True),
    lambda a, b, w: checkpoint(lambda x: F.dropout(x @ w).tanh(), a + b, use_reentrant=False),
]


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(device, same, tmp_path, seed):
    rng = random.Random(seed)
    options = {"device_budget": rng.choice([0, 0, 20_000, 60_000]), "host_budget": rng.choice([0, 2**17, None])}
    options |= {"use_streams": rng.random() < 0.8, "use_pin_memory": rng.random() < 0.8}
    manager = OffloadActivations(min_offload_size=rng.choice([0, 1024]), offload_dir=tmp_path, **options)
    leaves = [torch.randn(SIDE, SIDE, device=device, requires_grad=True) for _ in range(3)]

    def forward():
        order, values = random.Random(seed), [leaves[0] * 1, leaves[1] * 1]
        for _ in range(40):
            values.append(order.choice(STEPS)(values[-1], order.choice(values), leaves[2]))
            if len(values) > 4:
                values.pop(order.randrange(4))
            if order.random() < 0.2:
                (values[-1] * 2).exp()  # a branch that leads nowhere
        return values[-1].square().sum()

    def run(context):
        torch.manual_seed(seed)
        with context:
            loss = forward()
            first = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True) if seed % 3 == 0 else None
        return loss.detach(), first, torch.autograd.grad(loss, leaves, allow_unused=True)

    same(run(manager), run(PLAIN))
    assert manager.stats.offloaded_tensors > 10


class Witness(torch.autograd.Function):
    """Saves the tensors that `make` gives, and hands what comes back to `check`."""

    @staticmethod
    def forward(ctx, x, make, check):
        ctx.save_for_backward(*make())
        ctx.check = check
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.check(*ctx.saved_tensors)
        return grad, None, None


def round_trip(manager, make):
    got = []
    with manager:
        out = Witness.apply(torch.ones((), requires_grad=True), make, lambda *tensors: got.extend(tensors))
    out.backward()
    return got


@pytest.mark.parametrize(
    "dtype", ["bool", "int16", "float8_e4m3fn", "float8_e8m0fnu", "bfloat16", "uint32", "complex128"]
)
@pytest.mark.parametrize(
    ("shape", "strides", "offset"),
    [
        ((9, 361), (368, 1), 0),
        ((50, 40), (1, 50), 3),
        ((7, 1100), (0, 1), 77),
        ((1100,), (7,), 5),
        ((1, 2000), (9, 1), 1),
    ],
)
def test_any_dtype_comes_back_with_its_strides_and_alignment(eager, device, dtype, shape, strides, offset):
    dtype = getattr(torch, dtype)
    memory = torch.randint(2, (8000 * dtype.itemsize,), dtype=torch.uint8, device=device)
    expected = memory.view(dtype).as_strided(shape, strides, offset)
    (got,) = round_trip(eager, lambda: [memory.clone().view(dtype).as_strided(shape, strides, offset)])
    assert eager.stats.offloaded_tensors == 1
    assert (got.dtype, got.device, got.stride()) == (dtype, expected.device, strides)
    assert got.storage_offset() == offset
    assert got.data_ptr() % 64 == expected.data_ptr() % 64
    assert torch.equal(*(tensor.contiguous().view(torch.uint8) for tensor in (got, expected)))


def test_what_cannot_be_moved_stays(eager, same):
    class Tagged(torch.Tensor):
        pass

    dense = torch.randn(64, 64)
    makers = [
        lambda: dense.to_sparse(),
        lambda: dense.clone().as_subclass(Tagged),
        lambda: torch.from_numpy(dense.numpy().copy()),
        lambda: dense.clone().share_memory_(),
        lambda: torch.nested.nested_tensor([dense, dense[:3]], layout=torch.jagged),
        lambda: dense.to("meta"),
        lambda: dense.clone()[:0],
    ]
    sparse, tagged, borrowed, shared, nested, meta, empty = round_trip(eager, lambda: [make() for make in makers])
    same([sparse.to_dense(), tagged.as_subclass(torch.Tensor), borrowed, shared, nested.values()[:64]], [dense] * 5)
    assert (meta.is_meta, empty.shape, eager.stats.offloaded_tensors, eager.stats.kept_tensors) == (True, (0, 64), 0, 7)


def test_two_live_graphs_and_a_pass_with_no_gradient_between(eager, chain, device, same):
    def run(context):
        with context:
            first = chain(inputs[0])
        with context:
            second = chain(inputs[1])
        with context, torch.no_grad():
            chain(inputs[1])
        return [torch.autograd.grad(loss, x) for loss, x in zip((first, second), inputs, strict=True)]

    inputs = [torch.randn(1000, device=device, requires_grad=True) for _ in range(2)]
    same(run(eager), run(PLAIN))
    assert eager.stats.offloaded_tensors == 16


@pytest.mark.parametrize("inside", [False, True])
def test_double_backward(eager, chain, device, same, inside):
    def run(context):
        with context:
            loss = chain(x)
        with context if inside else PLAIN:
            (grad,) = torch.autograd.grad(loss, x, create_graph=True)
            return torch.autograd.grad(grad.square().sum() + loss, x)

    x = torch.randn(1000, device=device, requires_grad=True)
    same(run(eager), run(PLAIN))
    assert eager.stats.offloaded_tensors >= 8


@pytest.mark.parametrize("size", [4, 10_000])
@pytest.mark.parametrize("inner", [contextlib.nullcontext, NoOpManager])
def test_an_edit_in_place_is_autograds_error(eager, chain, size, inner):
    x = torch.randn(size, requires_grad=True)
    with eager, inner():
        hidden = x * 2
        loss = chain(hidden.sin())
        hidden[1:].mul_(3)
        del hidden
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_edit_that_autograd_cannot_see_has_the_same_effect(eager, chain, device, same):
    def run(context):
        with context:
            hidden = x * 2
            loss = chain(hidden.sin())
            hidden.data.mul_(3)
            loss = loss + chain(hidden.cos())
            del hidden
        return torch.autograd.grad(loss, x)

    x = torch.randn(1000, device=device, requires_grad=True)
    same(run(eager), run(PLAIN))


def test_an_edit_during_backward_is_noticed_by_the_next_user(eager):
    with eager:
        hidden = torch.randn(1000, requires_grad=True) * 2
        out = Witness.apply(hidden.sin(), lambda tensor=hidden: [tensor], lambda tensor: tensor.zero_())
        del hidden
    assert eager.stats.offloaded_tensors == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_new_tensor_at_a_freed_ones_address(eager, device, same):
    addresses, got = [], []

    def make(value):
        tensor = torch.full((1000,), float(value), device=device)
        addresses.append(tensor.data_ptr())
        return [tensor]

    out = torch.ones((), requires_grad=True)
    with eager:
        for value in range(50):
            out = Witness.apply(out, lambda value=value: make(value), lambda tensor: got.append(tensor.unique().item()))
    out.backward()
    assert len(set(addresses)) < 50
    assert got == list(reversed(range(50)))


def test_threads_share_one_manager(eager, chain, device, same):
    def run(x, context=eager):
        with context:
            return torch.autograd.grad(chain(x, 30), x)

    inputs = [torch.randn(2000, device=device, requires_grad=True) for _ in range(12)]
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(run, inputs)), [run(x, PLAIN) for x in inputs])


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("host_budget", [None, "100MiB"])
def test_a_gpu_that_lags_far_behind_on_a_stream_of_the_users(tmp_path, chain, same, host_budget):
    manager = OffloadActivations(device_budget="64MiB", host_budget=host_budget, offload_dir=tmp_path)
    x = torch.randn(2**22, device="cuda", requires_grad=True)
    expected = torch.autograd.grad(chain(x, 24), x)
    torch.cuda.synchronize()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            with manager:
                torch.cuda._sleep(10**8)  # That many cycles keep the stream busy for about 50 ms.
                loss = chain(x, 24)
            torch.cuda._sleep(10**8)
            same(torch.autograd.grad(loss, x), expected)


def test_a_frozen_weight_whose_data_is_swapped_before_backward(eager):
    weight, x = torch.nn.Parameter(torch.ones(1000), requires_grad=False), torch.ones(1000, requires_grad=True)
    with eager:
        loss = (x * weight).sum()
    weight.data = torch.full((1000,), 2.0)
    assert torch.autograd.grad(loss, x)[0].unique().tolist() == [2]
