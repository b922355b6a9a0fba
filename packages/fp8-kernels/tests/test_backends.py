"""Every back end against the formats' definitions. test_triton.py runs this file in Triton's interpreter."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from elbowroom.fp8_kernels import backends, dequantize_fp8, fp8_linear, quantize_fp8

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy warns about NaN in the interpreter.

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
BLOCKS = [(128, 128), (1, 32), (1, 32), (16, 64), (1, 4096), (4096, 4096), (3, 16), (32, 1), (5, 24)]


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def among_poison(tensor, rng, device):
    """The same values as a view with other strides, in memory that is otherwise NaN."""
    flipped, step = rng.random() < 0.25, rng.choice([1, 1, 1, 2])
    inner = tensor.mT if flipped else tensor
    *stack, rows, columns = inner.shape
    room = torch.full((*stack, rows + 2, (columns * step + 32) * tensor.itemsize), 255, dtype=torch.uint8)
    view = room.to(device).view(tensor.dtype)[..., 1:-1, 16 : 16 + columns * step : step].copy_(inner)
    return view.mT if flipped else view


def random_weight(rng, stack=()):
    shape = (*stack, rng.choice([1, 7, 48, 131, 200]), rng.choice([1, 16, 50, 96, 144, 320]))
    block = rng.choice(BLOCKS)
    codes = (torch.randn(shape) * 60).clamp(-448, 448).to(rng.choice([E4M3, E4M3, E5M2]))
    grid = torch.rand(*stack, *(math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=True)))
    scale_dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu])
    return (
        codes,
        ((grid * 4 + 117).byte().view(scale_dtype) if scale_dtype.itemsize == 1 else (grid / 100).to(scale_dtype)),
        block,
    )


def assert_as_close_as_torch(got, low_precision, exact):
    """No further from the exact result than twice what ordinary PyTorch is, in the same dtype."""
    assert (got.dtype, got.shape) == (low_precision.dtype, low_precision.shape)
    floor = exact.abs().max() * max(torch.finfo(got.dtype).eps, 2e-6)
    assert (got - exact).abs().max() <= 2 * (low_precision - exact).abs().max() + floor


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_every_code_dequantizes_exactly(backend, plain_dequantize, fp8, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=backend).view(fp8).repeat(4, 1)
    scales = torch.tensor([[1.0], [0.0137], [-3.3e-7], [2.0**121]], device=backend)
    same(dequantize_fp8(codes, scales, dtype), plain_dequantize(codes, scales, (1, 256)).to(dtype))


def test_every_e8m0_scale_is_read_exactly(backend, plain_dequantize):
    codes = torch.ones(256, 16, device=backend).to(E4M3)
    scales = torch.arange(256, dtype=torch.uint8, device=backend)[:, None]
    same(dequantize_fp8(codes, scales, torch.float32), plain_dequantize(codes, scales, (1, 16)))


@pytest.mark.parametrize("seed", range(30))
def test_dequantize_on_random_layouts(backend, plain_dequantize, seed):
    rng = random.Random(seed)
    codes, grid, block = random_weight(rng, rng.choice([(), (), (3,)]))
    dtype = rng.choice(FLOATS)
    got = dequantize_fp8(*(among_poison(t, rng, backend) for t in (codes, grid)), dtype, block_size=block)
    same(got.cpu(), plain_dequantize(codes, grid, block).to(dtype))


def test_quantize_rounds_to_nearest_with_ties_to_even(backend, plain_dequantize):
    steps = plain_dequantize(torch.arange(127, dtype=torch.uint8).view(E4M3)[None], torch.ones(1, 1), (1, 127))[0]
    middles, below = (steps[:-1] + steps[1:]) / 2, torch.arange(126)
    values = torch.cat([steps, middles.nextafter(steps[:-1]), middles, middles.nextafter(steps[1:])])
    expected = torch.cat([torch.arange(127), below, below + below % 2, below + 1])
    codes, scales = quantize_fp8(torch.stack([values, -values]).to(backend), (2, 512))
    assert scales.tolist() == [[1.0]]
    same(codes.view(torch.uint8).long().cpu(), torch.stack([expected, expected + 128]))


@pytest.mark.parametrize("seed", range(20))
def test_quantize_on_random_layouts(backend, seed):
    rng = random.Random(seed)
    codes, _, (rows, columns) = random_weight(rng, (2,))
    weight = (torch.randn(codes.shape) * torch.randn(codes.shape).exp() ** 2).to(rng.choice(FLOATS))
    got, scales = (t.cpu() for t in quantize_fp8(among_poison(weight, rng, backend), (rows, columns)))
    for _ in range(20):
        index = [rng.randrange(size) for size in scales.shape]
        place = index[0], *(slice(i * side, (i + 1) * side) for i, side in zip(index[1:], (rows, columns), strict=True))
        block = weight[place].float()
        same(scales[*index], block.abs().max() / torch.tensor(448.0))
        same(got[place].float(), (block / scales[*index]).clamp(-448, 448).to(E4M3).float())


def test_blocks_of_zeros_and_of_the_smallest_numbers(backend):
    weight = torch.tensor([0.0, 1e-44, 1e-37, 3e38], device=backend)[:, None].repeat(1, 32)
    restored = dequantize_fp8(*quantize_fp8(weight, (1, 32)), torch.float32)
    assert not restored[0].any()
    torch.testing.assert_close(restored, weight, rtol=0.07, atol=1e-43)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(backend, value):
    weight = torch.ones(130, 40, device=backend)
    weight[129, 17] = value
    with pytest.raises(ValueError, match="`weight` has values that are NaN, infinite"):
        quantize_fp8(weight)


@pytest.mark.parametrize("seed", range(45))
def test_products_and_their_gradients(backend, plain_dequantize, seed):
    rng = random.Random(seed)
    codes, grid, block = random_weight(rng)
    dtype, rows = FLOATS[seed % 3], rng.choice([1, 2, 3, 5, 16, 17, 40, 530])
    x, upstream = (torch.randn(rows, width).to(dtype) for width in reversed(codes.shape))
    bias = torch.randn(len(codes)).to(dtype) if seed % 2 else None

    def run(function, x, upstream, bias):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, bias) if tensor is not None]
        out = function(*leaves)
        return [tensor.detach().cpu() for tensor in (out, *torch.autograd.grad(out, leaves, upstream))]

    weight = plain_dequantize(codes, grid, block)
    exact = run(
        lambda x, b=None: F.linear(x, weight.double(), b),
        *(t if t is None else t.double() for t in (x, upstream, bias)),
    )
    rounded = weight.to(dtype).double()
    low_precision = run(
        lambda x, b=None: F.linear(x.double(), rounded, b if b is None else b.double()).to(dtype), x, upstream, bias
    )
    codes, grid, x, upstream = (among_poison(tensor, rng, backend) for tensor in (codes, grid, x, upstream))
    got = run(
        lambda x, b=None: fp8_linear(x, codes, grid, b, block_size=block),
        x,
        upstream,
        bias if bias is None else bias.to(backend),
    )
    for results in zip(got, low_precision, exact, strict=True):
        assert_as_close_as_torch(*results)


@pytest.mark.parametrize("quantize_input", [False, True])
@pytest.mark.parametrize("rows", [1, 16, 40])
def test_a_nan_code_reaches_its_own_output_alone(backend, rows, quantize_input):
    codes = torch.ones(20, 64).to(E4M3)
    codes.view(torch.uint8)[[3, 19], [5, 63]] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8)
    x = torch.ones(rows, 64, dtype=torch.bfloat16, device=backend, requires_grad=True)
    out = fp8_linear(x, codes.to(backend), torch.ones((), device=backend), quantize_input=quantize_input)
    out.backward(torch.ones_like(out))
    assert out.isnan().tolist() == [[n in (3, 19) for n in range(20)]] * rows
    assert x.grad.isnan().tolist() == [[k in (5, 63) for k in range(64)]] * rows


@pytest.mark.parametrize("seed", range(14))
def test_products_with_fp8_input(backend, plain_dequantize, seed):
    rng = random.Random(seed)
    codes, grid, block = random_weight(rng)
    x, bias = torch.randn(rng.choice([1, 70]), codes.shape[1]).bfloat16(), torch.randn(len(codes))
    pieces = [(piece, piece.abs().amax(1, keepdim=True) / torch.tensor(448.0)) for piece in x.float().split(128, 1)]
    rounded = torch.cat([(piece / scale).to(E4M3).float() * scale for piece, scale in pieces], 1)
    weight = plain_dequantize(codes, grid, block)

    operands = (among_poison(tensor, rng, backend) for tensor in (x, codes, grid))
    got = fp8_linear(*operands, bias.to(backend), block_size=block, quantize_input=True).cpu()
    low_precision = F.linear(rounded.bfloat16().float(), weight.bfloat16().float(), bias).bfloat16()
    assert_as_close_as_torch(got, low_precision, F.linear(rounded, weight, bias))


@pytest.fixture
def releases_gpu_cache():
    """Otherwise a later test's small tensor may keep a segment of several GiB reserved."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("releases_gpu_cache")
def test_offsets_past_two_to_the_31(backend, plain_dequantize):
    # Untouched pages of a large allocation take no memory.
    codes = torch.empty(3, 2**30 + 64, dtype=torch.uint8, device=backend).view(E4M3)[:, :64]
    codes.copy_(torch.randn(3, 64))
    scale = torch.ones(1, 1, device=backend)
    weight, x = plain_dequantize(codes, scale, (3, 64)), torch.eye(64, dtype=torch.float16, device=backend)
    same(dequantize_fp8(codes, scale, torch.float32), weight)
    same(dequantize_fp8(codes.T, scale, torch.float32), weight.T)
    for rows in (1, 16):
        same(fp8_linear(x[:rows], codes, scale).float(), weight.T[:rows])
    same(fp8_linear(x * 448, codes, scale, quantize_input=True).float(), weight.T * 448)

    strided = torch.empty(3, 2**30 + 64, dtype=torch.float16, device=backend)[:, :64].copy_(weight)
    same(quantize_fp8(strided, (1, 32))[0].float(), quantize_fp8(weight, (1, 32))[0].float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_gated_activations(backend, activation, dtype):
    gate, up, upstream = (torch.randn(5, 333, device=backend).mul(3).to(dtype) for _ in range(3))
    gate[0, :4] = torch.tensor([-1000, -90, 90, 1000])
    leaves = gate.double().requires_grad_(), up.double().requires_grad_()
    approximation = "tanh" if activation == "gelu_tanh" else "none"
    out = (F.silu(leaves[0]) if activation == "silu" else F.gelu(leaves[0], approximate=approximation)) * leaves[1]

    module = backends.backend_for(gate.device)
    got = module.gated(gate, up, activation), *module.gated_backward(upstream, gate, up, activation)
    for ours, exact in zip(got, (out, *torch.autograd.grad(out, leaves, upstream.double())), strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.double(), exact.detach(), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=5e-5)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("block", [(1, 32), (128, 128), (2, 5000)])
def test_few_rows_over_several_steps_of_the_depth(backend, plain_dequantize, rows, block):
    codes, grid = quantize_fp8(torch.randn(35, 4208, device=backend), block)
    x, bias = torch.randn(rows, 4208, device=backend).bfloat16(), torch.randn(35, device=backend)
    weight = plain_dequantize(codes, grid, block)
    low_precision = F.linear(x.float(), weight.bfloat16().float(), bias).bfloat16()
    got = fp8_linear(x, codes, grid, bias, block_size=block)
    assert_as_close_as_torch(got, low_precision, F.linear(x.float(), weight, bias))
