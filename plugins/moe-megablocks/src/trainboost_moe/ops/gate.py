"""The gate between an expert's two products. One form covers SwiGLU, tanh GeGLU and gpt-oss's clamped variant:

g = min(gate, limit)        u = clamp(up, -limit, limit) + shift        out = g sigmoid(g (linear + cubic g^2)) u
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import widen
from trainboost_moe import native


class Gate(NamedTuple):
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False
    """Whether gate and up alternate along a row. Otherwise each is one half of it."""

    def halves(self, both: Tensor) -> tuple[Tensor, ...]:
        return (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)

    def apply(self, both: Tensor) -> Tensor:
        gate, up = self.halves(widen(both))
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit) + self.shift
        return (gate * torch.sigmoid(gate * (self.linear + self.cubic * gate * gate)) * up).to(both.dtype)


SWIGLU = Gate()
GEGLU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
SQUARED_RELU = Gate(math.inf)
"""Stands for experts that have no gate, as in Nemotron-H. The kernels never see it."""


def squared_relu(up: Tensor) -> Tensor:
    return up.relu().square()


def squared_relu_backward(grad: Tensor, up: Tensor, scales: Tensor, order: Tensor, again: bool) -> tuple[Any, ...]:
    """As `BACKWARD`."""
    positive = widen(up).relu()
    out, grad_up = positive.square(), positive.mul_(grad).mul_(2 * scales[:, None])
    grad_weights = torch.empty_like(scales).index_put_((order,), (out * grad).sum(1).to(scales.dtype))
    return out.mul_(scales[:, None]).to(up.dtype) if again else None, grad_up.to(up.dtype), grad_weights


def _forward(both: Tensor, form: Gate) -> Tensor:
    return form.apply(both)


def _backward(grad: Tensor, both: Tensor, scales: Tensor, order: Tensor, form: Gate, again: bool) -> tuple[Any, ...]:
    """Written out, because autograd is off inside an op."""
    gate, up = form.halves(widen(both))
    g, u = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit) + form.shift
    sigmoid, upstream = torch.sigmoid(g * (form.linear + form.cubic * g * g)), grad * scales[:, None]
    slope = sigmoid + g * sigmoid * (1 - sigmoid) * (form.linear + 3 * form.cubic * g * g)
    grad_both, out = torch.empty_like(both), g * sigmoid * u
    grad_gate, grad_up = form.halves(grad_both)
    grad_gate.copy_((upstream * slope * u).masked_fill_(gate > form.limit, 0))
    grad_up.copy_((upstream * g * sigmoid).masked_fill_(up.abs() > form.limit, 0))
    grad_weights = torch.empty_like(scales).index_put_((order,), (out * grad).sum(1).to(scales.dtype))
    return (out * scales[:, None]).to(both.dtype) if again else None, grad_both, grad_weights


def _few_rows(args: tuple[Any, ...]) -> tuple[Any, ...]:
    *tensors, order = (each[:37] for each in args[:4])
    return *tensors, torch.arange(len(order), dtype=order.dtype, device=order.device).roll(1), *args[4:]


# Inputs are contiguous. This one is for products that don't have the gate inside.
FORWARD: Kernel[..., Tensor] = Kernel(_forward, rows={0: 0}, triton="trainboost_moe.kernels.gate:forward")
# For `scales * form.apply(both)`: that value if it is wanted `again`, the gradient of `both`, and that of
# `scales` back in the slots' order.
BACKWARD: Kernel[..., tuple[Any, ...]] = Kernel(
    _backward,
    rows=_few_rows,
    triton="trainboost_moe.kernels.gate:backward",
    native=(native.LIBRARY, native.gate_backward),
)
