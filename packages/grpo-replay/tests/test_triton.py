"""The Triton kernels compiled for real chips, with no GPU. test_attention.py checks their values."""

import re
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from elbowroom.grpo_replay.inference.decode_batch import BatchShape, DecodeBatch  # noqa: E402
from elbowroom.grpo_replay.inference.kernels import triton_decode  # noqa: E402
from elbowroom.grpo_replay.inference.kv_cache import Pool  # noqa: E402
from elbowroom.grpo_replay.model.forward.attention import Scoring  # noqa: E402
from elbowroom.grpo_replay.model.forward.blocks import Block  # noqa: E402
from elbowroom.grpo_replay.model.forward.triton_attention import TritonAttention  # noqa: E402

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
# Each has the chip, the dtype, the query heads, the key heads, the widths, and whether there are a cap and sinks.
LAYERS = {
    "Qwen3": (90, torch.bfloat16, 16, 8, 128, 128, False),
    "Qwen2.5": (89, torch.bfloat16, 28, 4, 128, 128, False),
    "gpt-oss": (100, torch.bfloat16, 64, 8, 64, 64, True),
    "DeepSeek": (80, torch.bfloat16, 16, 16, 192, 128, False),
    "Gemma 4": (89, torch.bfloat16, 8, 1, 512, 512, True),
    "float32": (89, torch.float32, 9, 3, 64, 64, False),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_the_kernels_compile_and_fit_the_chip(monkeypatch, tmp_path, layer):
    chip, dtype, heads, key_heads, key_width, value_width, has_extras = LAYERS[layer]
    target, binaries, launch = GPUTarget("cuda", chip, 32), [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: chip, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *arguments, **options: binaries.append(launch(*arguments, **options | {"warmup": True})),
    )
    shapes = (heads, key_width), (key_heads, key_width), (key_heads, value_width)
    tensors = [torch.empty(64, *shape, dtype=dtype) for shape in shapes]
    scoring = Scoring(0.1, 30.0, 0.0, 128, torch.empty(heads)) if has_extras else Scoring(0.1)
    attention = TritonAttention([Block(range(64), range(64), 0)])
    output, log_sum = attention.forward(*tensors, scoring, 0)
    attention.backward(output, *tensors, output, log_sum, scoring, 0)
    pool = Pool(*(torch.empty(key_heads, 5, 16, width, dtype=dtype) for width in (key_width, value_width)))
    batch = DecodeBatch(BatchShape(64, 16, 8, 65), [scoring.window], torch.device("cpu"))
    triton_decode.attend(*tensors, scoring, pool, batch)

    assert len(binaries) == 5
    for binary in binaries:
        assert binary.metadata.shared <= SHARED_MEMORY[chip], binary.name
        (path := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", path], text=True)
        assert int(re.search(r"STACK:(\d+)", code)[1]) <= 128, binary.name  # It spills next to no registers.
        if binary.name != "join_parts" and dtype == torch.bfloat16:
            assert re.search(r"HG?MMA", code), binary.name  # It uses the tensor cores.
            assert re.search(r"LDG(STS)?\S*\.128", code), binary.name
