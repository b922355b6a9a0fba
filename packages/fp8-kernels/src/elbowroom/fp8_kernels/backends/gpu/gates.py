"""The kernels for `activation(gate) * up`, in float32 and rounded once. All tensors are contiguous."""

import triton
import triton.language as tl


@triton.jit
def forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.tensor, ACTIVATION: tl.constexpr, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gates, ups = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count).to(tl.float32)
    share, _ = _share_and_slope(gates, ACTIVATION)
    tl.store(out + at, (gates * share * ups).to(out.dtype.element_ty), at < count)


@triton.jit
def backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    for_gate: tl.tensor,
    for_up: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gates, ups = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count).to(tl.float32)
    grads = tl.load(grad + at, at < count).to(tl.float32)
    share, slope = _share_and_slope(gates, ACTIVATION)
    tl.store(for_gate + at, (grads * ups * (share + gates * slope)).to(for_gate.dtype.element_ty), at < count)
    tl.store(for_up + at, (grads * gates * share).to(for_up.dtype.element_ty), at < count)


@triton.jit
def _share_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is `x * share(x)`. Gives that share and its derivative."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1 - share)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return share, slope
