"""Our attention and CPU products against plain PyTorch in float64, for random shapes. On `cuda` they are Triton's."""

import random
from types import SimpleNamespace

import pytest
import torch

from elbowroom.grpo_replay.inference.capacity import PAGE, pages_for
from elbowroom.grpo_replay.inference.decode_batch import BatchShape, DecodeBatch
from elbowroom.grpo_replay.inference.kv_cache import LayerShapes, allocate_pools
from elbowroom.grpo_replay.inference.paged_attention import gathering_attention
from elbowroom.grpo_replay.inference.requests import Request
from elbowroom.grpo_replay.inference.scheduler import Row, Span
from elbowroom.grpo_replay.model.forward import tiled_attention
from elbowroom.grpo_replay.model.forward.attention import Scoring
from elbowroom.grpo_replay.model.forward.block_attention import BlockAttention
from elbowroom.grpo_replay.model.forward.blocks import group_blocks


def plain_attention(query, key, value, scoring):
    """One whole sequence, as [heads, tokens, width]."""
    key, value = (tensor.double().repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    scores, tokens = query.double() @ key.mT * scoring.scale, key.shape[1]
    scores = scores if scoring.soft_cap is None else (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    is_seen = (
        torch.ones(tokens, tokens, dtype=torch.bool, device=key.device).tril().triu(1 - (scoring.window or tokens))
    )
    weights = scores.exp() * is_seen[-query.shape[1] :]
    sinks = 0 if scoring.sinks is None else scoring.sinks.double().exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sinks) @ value


def random_layer(rng, device):
    """Return a layer's query heads, key heads, key width and value width, and its scoring."""
    torch.manual_seed(rng.randrange(1000))
    heads, key_heads = rng.choice([(1, 1), (2, 2), (3, 1), (4, 2)])
    sinks = rng.choice([None, torch.randn(heads, device=device, requires_grad=True)])
    scoring = Scoring(0.3, rng.choice([None, None, 1.5]), 0.0, rng.choice([None, 1, 5, 16, 50]), sinks)
    return heads, key_heads, *rng.choice([(16, 16), (24, 16), (32, 80)]), scoring


@pytest.mark.parametrize("seed", range(8))
def test_runs_of_a_prompt_may_see_each_other_both_ways(monkeypatch, device, seed):
    monkeypatch.setattr(tiled_attention, "TILE", 12)
    rng = random.Random(seed)
    edges = sorted(rng.sample(range(60), 4))
    runs, completion = [range(*edges[:2]), range(*edges[2:])], rng.randint(1, 9)
    scoring = Scoring(0.3, rng.choice([None, 1.5]), window=rng.choice([None, 2 * max(map(len, runs))]))
    torch.manual_seed(seed)
    tensors = [torch.randn(1, 2, 60 + completion, 16, device=device, requires_grad=True) for _ in range(3)]
    got = BlockAttention(group_blocks([([0] * 60, [[0] * (completion + 1)])], [runs]))(*tensors, scoring)

    distance = torch.arange(60 + completion)[:, None] - torch.arange(60 + completion)
    is_seen = distance >= 0
    for run in runs:
        is_seen[run.start : run.stop, run.start : run.stop] = True
    is_seen &= distance < (scoring.window or 99)
    scores = scoring.capped(tensors[0] @ tensors[1].mT * 0.3).masked_fill(~is_seen.to(device), -torch.inf)
    expected, weights = (scores.softmax(-1) @ tensors[2]).transpose(1, 2), torch.randn_like(got)
    torch.testing.assert_close(got, expected)
    grads = (torch.autograd.grad(output, tensors, weights) for output in (got, expected))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_packed_rows_attend_as_each_sequence_would_alone(monkeypatch, device, seed):
    monkeypatch.setattr(tiled_attention, "TILE", 12)
    rng = random.Random(seed)
    heads, key_heads, key_width, value_width, scoring = random_layer(rng, device)
    dtype = torch.bfloat16 if seed % 6 == 0 else torch.float32
    lengths = [(rng.randint(1, 80), [rng.choice([0, 1, 12, 70]) for _ in range(rng.randint(0, 3))]) for _ in range(2)]
    tokens = sum(prompt + sum(completions) for prompt, completions in lengths)
    shapes = (heads, key_width), (key_heads, key_width), (key_heads, value_width)
    tensors = [torch.randn(n, tokens, width, device=device, dtype=dtype, requires_grad=True) for n, width in shapes]

    expected, at = [], 0
    for prompt, completions in lengths:
        in_prompt = list(range(at, at := at + prompt))
        expected.append(plain_attention(*(tensor[:, in_prompt] for tensor in tensors), scoring))
        for length in completions:
            sequence = in_prompt + list(range(at, at := at + length))
            expected.append(plain_attention(*(tensor[:, sequence] for tensor in tensors), scoring)[:, prompt:])
    expected = torch.cat(expected, 1).transpose(0, 1).to(dtype)
    groups = [([0] * prompt, [[0] * (length + 1) for length in completions]) for prompt, completions in lengths]
    got = BlockAttention(group_blocks(groups))(*(tensor[None] for tensor in tensors), scoring)[0]

    inputs, upstream = [*tensors, *([] if scoring.sinks is None else [scoring.sinks])], torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (got, expected)]
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_backward_drops_the_weights_that_forward_dropped(monkeypatch, device):
    monkeypatch.setattr(tiled_attention, "TILE", 3)
    attention = BlockAttention(group_blocks([([0] * 4, [[0] * 5])]))
    tensors = [torch.randn(1, 1, 8, 2, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3)]

    def attend(*tensors, dropout=0.5):
        torch.manual_seed(0)
        return attention(*tensors, Scoring(0.5, dropout=dropout))

    assert not torch.allclose(attend(*tensors), attend(*tensors, dropout=0.0))
    assert torch.autograd.gradcheck(attend, tensors, fast_mode=True)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_a_decode_step_attends_over_scattered_pages(device, is_compiled, seed):
    kernel, rng = gathering_attention, random.Random(seed)
    if is_compiled:
        pytest.importorskip("numba" if device == "cpu" else "triton")
        name = "cpu_attention" if device == "cpu" else "triton_decode"
        kernel = pytest.importorskip(f"elbowroom.grpo_replay.inference.kernels.{name}").attend
    heads, key_heads, key_width, value_width, scoring = random_layer(rng, device)
    dtype, window = torch.bfloat16 if seed % 4 == 0 else torch.float32, scoring.window

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    shapes = LayerShapes([(randn(1, key_heads, 1, key_width), randn(1, key_heads, 1, value_width), window)])
    (pool,) = allocate_pools(shapes, SimpleNamespace(pages={window: 400}), is_compiled and device == "cpu")
    for tensor in pool:
        tensor.fill_(torch.nan)
    free = rng.sample(range(1, 401), 400)

    def cached(length, new=0):
        pages = [free.pop() for _ in range(pages_for(length + new))]
        contents = randn(key_heads, length + new, key_width), randn(key_heads, length + new, value_width)
        for at in range(max(length - (window or length) + 1 if window else 0, 0), length):
            pool.keys[:, pages[at // PAGE], at % PAGE] = contents[0][:, at]
            pool.values[:, pages[at // PAGE], at % PAGE] = contents[1][:, at]
        return Span(0, {window: pages}, length), contents

    rows, sequences = [], []
    for count in (rng.choice([1, 3, 18]), 2):
        prefix, shared = cached(rng.choice([0, 16, 45, 530 if seed % 8 == 1 else 3]))
        for _ in range(count):
            suffix, contents = cached(rng.choice([0, 15, 16, 70]), new=1)
            rows.append(Row(Request((1,), 9, ""), prefix, suffix))
            sequences.append([torch.cat(pair, 1) for pair in zip(shared, contents, strict=True)])
    batch = DecodeBatch(BatchShape(len(rows), 1, 34 if seed % 8 == 1 else 3, 5), [window], torch.device(device))
    batch.load(rows)
    query, new = randn(len(rows), heads, key_width), [torch.stack([s[n][:, -1] for s in sequences]) for n in (0, 1)]
    got = kernel(query, *new, scoring, pool, batch)

    expected = [plain_attention(q[:, None], *s, scoring)[:, 0] for q, s in zip(query, sequences, strict=True)]
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(got, torch.stack(expected).to(dtype), atol=tolerance, rtol=tolerance)
    for stored, tokens in zip(pool, new, strict=True):
        places = [(row.suffix.pages[window][-1], row.suffix.length % PAGE) for row in rows]
        assert torch.equal(torch.stack([stored[:, page, offset] for page, offset in places]), tokens)


@pytest.mark.parametrize("seed", range(30))
@torch.no_grad()
def test_the_cpu_product_of_few_rows(seed):
    pytest.importorskip("numba")
    from elbowroom.grpo_replay.inference.kernels.cpu_products import FewRowsLinear

    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, outputs, width, rank = rng.randint(1, 19), rng.randint(1, 70), 16 * rng.randint(1, 5), rng.choice([1, 16, 20])
    x, weight, bias = (
        torch.randn(1, width, rows).mT,
        torch.randn(outputs, width),
        rng.choice([None, torch.randn(outputs)]),
    )
    adapter = rng.choice([None, (torch.randn(rank, width), torch.randn(outputs, rank), 0.3)])
    merged = weight.double() + (0 if adapter is None else 0.3 * adapter[1].double() @ adapter[0].double())
    expected = x.double() @ merged.T + (0 if bias is None else bias)
    torch.testing.assert_close(FewRowsLinear(None, weight, bias, adapter)(x), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(3, 1, 48), (2, 5, 16), (1, 7)])
@torch.no_grad()
def test_the_cpu_norm_and_silu_of_few_rows(shape):
    kernels = pytest.importorskip("elbowroom.grpo_replay.inference.kernels.cpu_elementwise")
    torch.manual_seed(0)
    x, norm = torch.randn(shape) * 40, torch.nn.RMSNorm(shape[-1], eps=300.0)
    norm.weight.normal_()
    torch.testing.assert_close(kernels.FewRowsNorm(norm, norm.weight, norm.eps)(x), norm(x))
    torch.testing.assert_close(kernels.silu(x), torch.nn.functional.silu(x))
