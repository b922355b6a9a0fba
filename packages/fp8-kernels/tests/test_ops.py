"""Layouts, refusals, and the operators under autograd, autocast and the compiler."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from elbowroom.fp8_kernels import backends, dequantize_fp8, fp8_linear, operators, quantize_fp8

E4M3 = torch.float8_e4m3fn


def codes_of(*shape):
    return torch.randn(shape).to(E4M3)


def test_the_last_block_is_the_short_one():
    weight = dequantize_fp8(torch.ones(192, 128).to(E4M3), torch.tensor([[1.0], [2.0]]))
    assert weight.dtype == torch.bfloat16
    assert weight.unique(dim=1)[:, 0].tolist() == [1] * 128 + [2] * 64


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "scales", "grid", "block"),
    [
        ((256, 128), (2, 1), (2, 1), (128, 128)),
        ((131, 128), (2, 1), (2, 1), (128, 128)),
        ((128, 200), (1, 2), (1, 2), (128, 128)),
        ((300, 70), (), (1, 1), (300, 70)),
        ((300, 70), (1,), (1, 1), (300, 70)),
        ((300, 70), (300,), (300, 1), (1, 70)),
        ((300, 70), (300, 1), (300, 1), (1, 70)),
        ((6, 96), (6, 3), (6, 3), (1, 32)),
        ((512, 48), (2, 3), (2, 3), (256, 16)),
        ((3, 130, 20), (3, 2, 1), (3, 2, 1), (128, 20)),
        ((3, 130, 20), (3,), (3, 1, 1), (130, 20)),
        ((3, 130, 20), (3, 130), (3, 130, 1), (1, 20)),
    ],
)
def test_blocks_are_told_from_the_grid(plain_dequantize, shape, scales, grid, block, scale_dtype):
    codes, scales = codes_of(*shape), torch.rand(scales).to(scale_dtype)
    assert torch.equal(dequantize_fp8(codes, scales), plain_dequantize(codes, scales.view(grid), block).bfloat16())


def test_a_given_block_size_overrules_the_usual_one(plain_dequantize):
    codes, scales = codes_of(192, 16), torch.rand(2, 1)
    got = dequantize_fp8(codes, scales, torch.float32, block_size=(96, 16))
    assert torch.equal(got, plain_dequantize(codes, scales, (96, 16)))


W, SCALE = torch.ones(300, 16).to(E4M3), torch.ones(3, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dequantize_fp8(W, torch.ones(5, 1)), ValueError, "5 scales for 300 rows. Pass `block_size`"),
        (lambda: dequantize_fp8(W, torch.ones(3, 32)), ValueError, "32 scales for 16 columns"),
        (lambda: dequantize_fp8(W, torch.ones(0, 1)), ValueError, "0 scales"),
        (lambda: dequantize_fp8(W, torch.ones(16)), ValueError, r"`scale_inv` has the shape \[16\]"),
        (lambda: dequantize_fp8(W, SCALE, block_size=(64, 64)), ValueError, r"needs \[5, 1\]"),
        (lambda: dequantize_fp8(W, SCALE, block_size=128), ValueError, "two positive integers"),
        (lambda: dequantize_fp8(W, None), ValueError, "`scale_inv` is missing"),
        (lambda: dequantize_fp8(W, SCALE.long()), TypeError, "`scale_inv` must be"),
        (lambda: dequantize_fp8(W.bfloat16(), SCALE), TypeError, "`W` must be one of float8_e4m3fn"),
        (lambda: dequantize_fp8(W, SCALE, torch.int8), TypeError, "`dtype` must be"),
        (lambda: dequantize_fp8(W, SCALE.to("meta")), ValueError, "`scale_inv` is on meta"),
        (lambda: quantize_fp8(W), TypeError, "`weight` must be"),
        (lambda: quantize_fp8(torch.ones(4)), ValueError, "`weight` must be a matrix"),
        (lambda: quantize_fp8(torch.ones(4, 4), (0, 4)), ValueError, "two positive integers"),
        (lambda: fp8_linear(torch.ones(2, 15), W, SCALE), ValueError, "`x` has the shape"),
        (lambda: fp8_linear(torch.ones(2, 16).long(), W, SCALE), TypeError, "`x` must be"),
        (lambda: fp8_linear(torch.ones(16), W, SCALE, torch.ones(1)), ValueError, "`bias` has the shape"),
        (lambda: fp8_linear(torch.ones(16), W[None], SCALE[None]), ValueError, "one matrix"),
        (lambda: fp8_linear(torch.ones(16), W.clone().requires_grad_(), SCALE), ValueError, "frozen"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("leading", "shape"), [((), (5, 16)), ((2, 3, 4), (5, 16)), ((2, 0), (5, 16)), ((2,), (5, 0))])
def test_any_leading_dimensions(leading, shape):
    codes, scales = quantize_fp8(torch.randn(shape))
    x, bias = torch.randn(*leading, shape[1]), torch.randn(5)
    expected = F.linear(x, dequantize_fp8(codes, scales, torch.float32), bias)
    torch.testing.assert_close(fp8_linear(x, codes, scales, bias), expected)


def test_first_and_second_derivatives():
    codes, scales = quantize_fp8(torch.randn(5, 16), (2, 16))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 16), (5,))]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, bias: fp8_linear(x, codes, scales, bias, block_size=(2, 16)).sin(), inputs)


def test_backward_keeps_only_the_fp8_weight(device):
    codes, scales = quantize_fp8(torch.randn(64, 32, device=device))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), lambda _: None):
        fp8_linear(torch.randn(100, 32, device=device, requires_grad=True), codes, scales)
    assert kept == [codes.data_ptr(), scales.data_ptr()]


@pytest.mark.parametrize("name", ["reference", "numba"])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_cpu_never_holds_the_dequantized_weight(name, rows):
    module = backends.reference if name == "reference" else backends.backend_for(torch.device("cpu"))
    codes, grid = quantize_fp8(torch.randn(2048, 2048))
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        for transpose in (True, False):
            module.matmul(torch.randn(rows, 2048), codes, grid, None, (128, 128), transpose)
    assert 0 < max(sizes) <= codes.numel() * 4 / 8


def test_threads_share_the_work_and_may_call_at_once():
    codes, scales = quantize_fp8(torch.randn(1000, 1024), (1, 32))
    weight, inputs = dequantize_fp8(codes, scales, torch.float32), [torch.randn(rows, 1024) for rows in (1, 9, 70) * 4]
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda x: fp8_linear(x, codes, scales), inputs)
    for x, out in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(out, x @ weight.T, atol=2e-4, rtol=1e-4)


def test_autocast(device):
    codes, scales = quantize_fp8(torch.randn(24, 32, device=device))
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 32), (24,)))
    with torch.autocast(device, torch.bfloat16):
        out = fp8_linear(x, codes, scales, bias)
        out.sum().backward()
    weight = dequantize_fp8(codes, scales, torch.float32)
    assert (out.dtype, x.grad.dtype, bias.grad.tolist()) == (torch.bfloat16, torch.float32, [3] * 24)
    torch.testing.assert_close(out.float(), F.linear(x, weight, bias), atol=0.08, rtol=0.01)
    torch.testing.assert_close(x.grad, weight.sum(0).expand(3, -1), atol=0.08, rtol=0.01)


@pytest.mark.parametrize(("compiler", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compile_with_no_graph_break(device, compiler, dynamic):
    if compiler == "inductor" and device == "cpu" and shutil.which(os.environ.get("CXX", "g++")) is None:
        pytest.skip("Inductor needs a C++ compiler")

    def function(x, weight, bias):
        codes, scales = quantize_fp8(weight, (128, 32))
        with torch.autocast(device, torch.bfloat16):
            return fp8_linear(x, codes, scales, bias).float(), dequantize_fp8(codes, scales)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=compiler, dynamic=dynamic)
    weight = torch.randn(130, 64, device=device)
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 64), (130,)))
    results = [
        (*out, *torch.autograd.grad(out[0].sum(), (x, bias)))
        for out in (f(x, weight, bias) for f in (compiled, function))
    ]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_opcheck(device):
    weight, block = torch.randn(130, 64, device=device), (128, 32)
    codes, grid = quantize_fp8(weight, block)
    stored = codes.view(torch.uint8), E4M3, grid, block
    x, grad, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 64), (20, 130), (130,)))
    for operator, arguments in (
        (operators.quantize, (weight, block)),
        (operators.dequantize, (*stored, torch.bfloat16)),
        (operators.matmul, (x, *stored, True, bias, False)),
        (operators.matmul, (x, *stored, True, None, True)),
        (operators.matmul, (grad, *stored, False, None, False)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_importing_loads_no_compiler_and_plain_torch_serves_without_numba():
    script = """
import sys, torch
from elbowroom.fp8_kernels import fp8_linear, quantize_fp8
assert not {"numba", "triton", "transformers", "peft"} & set(sys.modules)
sys.modules["numba"] = None
print(fp8_linear(torch.ones(32), *quantize_fp8(torch.full((2, 32), 448.0))).tolist())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "[14336.0, 14336.0]\n", run.stderr
    assert run.stderr.count("pip install numba") == 1
