"""SwiGLU and GeGLU. A program takes one stretch of one row, so gate and up may be halves of a wider tensor."""

import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit

_BLOCK = 2048


@jit()
def _forward_kernel(
    out: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    g = tl.load(gate + row * gate_stride + column, inside, other=0).to(tl.float32)
    u = tl.load(up + row * up_stride + column, inside, other=0).to(tl.float32)
    tl.store(out + row * width + column, g * tl.sigmoid(g * (linear + cubic * g * g)) * u, inside)


@jit()
def _backward_kernel(
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    upstream = tl.load(grad + row * grad_stride + column, inside, other=0).to(tl.float32)
    g = tl.load(gate + row * gate_stride + column, inside, other=0).to(tl.float32)
    u = tl.load(up + row * up_stride + column, inside, other=0).to(tl.float32)
    s = tl.sigmoid(g * (linear + cubic * g * g))
    slope = s + g * s * (1 - s) * (linear + 3 * cubic * g * g)
    tl.store(grad_gate + row * width + column, upstream * u * slope, inside)
    tl.store(grad_up + row * width + column, upstream * g * s, inside)


def forward(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    rows, width = gate.shape
    out = gate.new_empty(*gate.shape)
    inputs = gate, gate.stride(0), up, up.stride(0)
    _forward_kernel[rows, cdiv(width, _BLOCK)](out, *inputs, width, linear, cubic, BLOCK=_BLOCK)
    return out


def backward(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> tuple[Tensor, Tensor]:
    rows, width = gate.shape
    outputs = gate.new_empty(*gate.shape), gate.new_empty(*gate.shape)
    inputs = grad, grad.stride(0), gate, gate.stride(0), up, up.stride(0)
    _backward_kernel[rows, cdiv(width, _BLOCK)](*outputs, *inputs, width, linear, cubic, BLOCK=_BLOCK)
    return outputs
