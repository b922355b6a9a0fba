"""The kernels for `activation(gate) * up`. They compute in float32 and round once. All tensors are contiguous."""

import triton
import triton.language as tl


@triton.jit
def forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.tensor, ACTIVATION: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Store `activation(gate) * up` in `out`."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gates, ups = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count).to(tl.float32)
    factor, _ = _factor_and_slope(gates, ACTIVATION)
    tl.store(out + at, (gates * factor * ups).to(out.dtype.element_ty), at < count)


@triton.jit
def backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    count: tl.tensor,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Store the gradients of `activation(gate) * up` in `gate_grad` and `up_grad`."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    gates, ups = tl.load(gate + at, at < count).to(tl.float32), tl.load(up + at, at < count).to(tl.float32)
    grads = tl.load(grad + at, at < count).to(tl.float32)
    factor, slope = _factor_and_slope(gates, ACTIVATION)
    tl.store(gate_grad + at, (grads * ups * (factor + gates * slope)).to(gate_grad.dtype.element_ty), at < count)
    tl.store(up_grad + at, (grads * gates * factor).to(up_grad.dtype.element_ty), at < count)


@triton.jit
def _factor_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return `factor(x)` and its derivative, where the activation is `x * factor(x)`."""
    if ACTIVATION == "silu":
        factor = tl.sigmoid(x)
        slope = factor * (1 - factor)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi).
        factor = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = factor * (1 - factor) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return factor, slope
