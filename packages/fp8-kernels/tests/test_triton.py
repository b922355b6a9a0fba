"""The Triton kernels with no GPU: run in the interpreter, and compiled for five chips. Neither measures speed."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from elbowroom.fp8_kernels.backends.gpu import convert, gates, launch, products  # noqa: E402

# Each chip, its shared memory for a block, and its tensor-core instructions for 16-bit and for FP8 operands.
CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024, r"HMMA\S*BF16", r"HMMA"),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 * 1024, r"HMMA\S*BF16", r"QMMA\S*E4M3"),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024, r"HG?MMA\S*BF16", r"QGMMA\S*E4M3"),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024, r"HMMA", r"UTCQMMA"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024, r"v_mfma_f32\w*bf16", r"v_mfma_f32"),
}
VECTOR_LOAD = r"LDG(STS)?\S*\.128|(global|buffer)_load_dwordx4"
KERNELS = {
    *(convert.run_maxima, convert.quantize, convert.dequantize),
    *(products.one_row, products.few_rows, products.both_fp8, gates.forward, gates.backward),
}


def test_the_kernels_pass_the_back_end_tests_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "--import-mode=importlib", "-p", "no:cacheprovider"]
    run = subprocess.run(
        [*command, str(Path(__file__).with_name("test_backends.py"))],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:]
    assert re.search(r"\d{3} passed", run.stdout)


def test_the_mended_interpreter_rounds_and_multiplies_as_a_gpu_does(exact_interpreter):
    builder = interpreter.InterpreterBuilder()
    # 1 + 3/512 is nearer to 1 + 1/128 than to 1, and 1 + 1/256 is a tie.
    unquantized = interpreter.TensorHandle(torch.tensor([[1 + 3 / 512, 1 + 1 / 256]]).numpy(), tl.float32)
    rounded = builder.create_fp_trunc(unquantized, tl.bfloat16)
    assert rounded.data.tolist() == [[0x3F81, 0x3F80]]

    column = interpreter.TensorHandle(rounded.data.T, tl.bfloat16)
    zero = interpreter.TensorHandle(torch.zeros(1, 1).numpy(), tl.float32)
    assert builder.create_dot(rounded, column, zero, None, 0).data.item() == (1 + 1 / 128) ** 2 + 1

    codes = interpreter.TensorHandle(torch.tensor([0x7F, 0x7E], dtype=torch.uint8).numpy(), tl.float8e4nv)
    assert str(builder.create_fp_to_fp(codes, tl.float16, None).data.tolist()) == "[nan, 448.0]"


@pytest.fixture(params=CHIPS)
def compiled(request, monkeypatch, tmp_path):
    """The launcher's own specialisations for one chip, on a 4096-unquantized bfloat16 layer, by kernel."""
    target = CHIPS[request.param][0]
    stub = SimpleNamespace(
        get_current_device=lambda: request.param, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", stub)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "has_fp8_hardware", lambda _: target.backend == "cuda" and target.arch >= 89)
    monkeypatch.setattr(torch.version, "hip", "7" if target.backend == "hip" else None)
    found = {}

    def compile_only(kernel, programs, *arguments, **options):
        binary = kernel.warmup(*arguments, grid=(programs,), enable_fp_fusion=True, **options)
        found[binary.hash] = kernel, binary

    monkeypatch.setattr(launch, "_launch", compile_only)
    unquantized, codes = (torch.empty(256, 4096, dtype=dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    for block in ((1, 32), (128, 128)):
        grid = torch.empty(256 // block[0], 4096 // block[1])
        launch.quantize(unquantized, block, codes, grid)
        launch.dequantize(codes, grid, block, unquantized)
        launch.matmul(unquantized[:16], codes, grid, unquantized[0, :256], block, True)
        launch.matmul(unquantized[:1], codes, grid, None, block, True)
        launch.fp8_matmul(unquantized, codes, grid, None, block)
    launch.dequantize(codes.view(torch.float8_e5m2), torch.empty(256, 128, dtype=torch.uint8), (1, 32), unquantized)
    launch.gated(unquantized, unquantized, "gelu_tanh")
    for activation in ("silu", "gelu"):
        launch.gated_backward(unquantized, unquantized, unquantized, activation)
    return request.param, list(found.values())


def machine_code(binary, folder):
    """The instructions, and the bytes that a thread spills."""
    if "amdgcn" in binary.asm:
        text = binary.asm["amdgcn"]
        return text, int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", text)[1])
    path = folder / f"{binary.hash}.cubin"
    path.write_bytes(binary.asm["cubin"])
    text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path], text=True)
    return text, sum(int(re.search(rf"{section}:(\d+)", text)[1]) for section in ("STACK", "LOCAL"))


def test_compiled_kernels_use_the_chip_well(compiled, tmp_path):
    chip, binaries = compiled
    _, shared_memory, bf16_instruction, fp8_instruction = CHIPS[chip]
    assert {kernel for kernel, _ in binaries} == KERNELS
    with ThreadPoolExecutor(2) as pool:
        codes = list(pool.map(lambda pair: machine_code(pair[1], tmp_path), binaries))
    for (kernel, binary), (code, spilled) in zip(binaries, codes, strict=True):
        assert binary.metadata.shared <= shared_memory, binary.name
        assert spilled == 0, binary.name
        assert re.search(VECTOR_LOAD, code), binary.name
        if kernel is products.few_rows:
            assert re.search(bf16_instruction, code)
        if kernel is products.both_fp8:
            assert re.search(fp8_instruction, code)
