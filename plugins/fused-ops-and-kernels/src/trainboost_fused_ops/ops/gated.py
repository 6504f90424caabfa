"""SwiGLU and GeGLU. SiLU and the tanh form of GELU are one function with different constants:

s = sigmoid(g (linear + cubic g^2))       y = g s u

dg = dy u (s + g s (1 - s) (linear + 3 cubic g^2))       du = dy g s
"""

import math

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import recompute
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import as_rows, from_rows, require_floats, widen

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # tanh(t) = 2 sigmoid(2t) - 1

Curve = tuple[float, float]
"""The constants `linear` and `cubic` of an activation."""
SILU, GELU = (1.0, 0.0), (_GELU_SLOPE, _GELU_SLOPE * 0.044715)
RELU = (2.0**40, 0.0)
"""So steep that the sigmoid is a step function, which makes the activation a ReLU."""


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return activate(gate, up, *SILU)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`."""
    return activate(gate, up, *GELU)


def activate(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    require_floats(gate=gate, up=up)
    if gate.shape != up.shape or gate.device != up.device:
        raise ValueError(f"gate and up must have one shape and device, not {tuple(gate.shape)} and {tuple(up.shape)}.")
    dtype = torch.promote_types(gate.dtype, up.dtype)
    gate, up = gate.to(dtype), up.to(dtype)
    out = _gated(gate, up, linear, cubic)
    if recompute.is_enabled():
        recompute.offer(out, _gated, (gate, up), linear, cubic)
    return out


def _forward(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    g = widen(gate)
    return (g * torch.sigmoid(g * (linear + cubic * g * g)) * up).to(gate.dtype)


def _backward(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> tuple[Tensor, Tensor]:
    g = widen(gate)
    s = torch.sigmoid(g * (linear + cubic * g * g))
    slope = s + g * s * (1 - s) * (linear + 3 * cubic * g * g)
    return (slope * up * grad).to(gate.dtype), (g * s * grad).to(gate.dtype)


FORWARD = Kernel(
    _forward,
    Triton("trainboost_fused_ops.kernels.gated:forward"),
    Native(native.LIBRARY, native.gated_forward),
    rows={0: 0, 1: 0},
)
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_fused_ops.kernels.gated:backward"),
    Native(native.LIBRARY, native.gated_backward),
    rows={0: 0, 1: 0, 2: 0},
)


@StaticOp
def _gated(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    return from_rows(FORWARD(as_rows(gate), as_rows(up), linear, cubic), gate)


@_gated.register_fake
def _(gate: Tensor) -> Tensor:
    return gate.new_empty(gate.shape)


@_gated.register_backward
def _(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> Gradients:
    grad_gate, grad_up = BACKWARD(as_rows(grad), as_rows(gate), as_rows(up), linear, cubic)
    return {"gate": from_rows(grad_gate, gate), "up": from_rows(grad_up, gate)}
