"""The gate between an expert's two products. One form covers SwiGLU, tanh GeGLU and gpt-oss's clamped variant:

g = min(gate, limit)        u = clamp(up, -limit, limit) + shift        out = g sigmoid(g (linear + cubic g^2)) u
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.tensors import widen
from trainboost_moe import native


class Gate(NamedTuple):
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False
    """Whether gate and up alternate along a row. Otherwise each is one half of it."""

    def halves(self, gate_up: Tensor) -> tuple[Tensor, ...]:
        return (gate_up[:, ::2], gate_up[:, 1::2]) if self.interleaved else gate_up.chunk(2, dim=1)

    def apply(self, gate_up: Tensor) -> Tensor:
        gate, up = self.halves(widen(gate_up))
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit) + self.shift
        return (gate * torch.sigmoid(gate * (self.linear + self.cubic * gate * gate)) * up).to(gate_up.dtype)


SWIGLU = Gate()
GEGLU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def squared_relu(up: Tensor) -> Tensor:
    """The activation of experts that have no gate, as in Nemotron-H."""
    return up.relu().square()


def squared_relu_backward(
    grad: Tensor, up: Tensor, scales: Tensor, order: Tensor, needs_hidden: bool
) -> tuple[Any, ...]:
    """As `BACKWARD`."""
    positive = widen(up).relu()
    out, grad_up = positive.square(), positive.mul_(grad).mul_(2 * scales[:, None])
    grad_weights = torch.empty_like(scales).index_put_((order,), (out * grad).sum(1).to(scales.dtype))
    return out.mul_(scales[:, None]).to(up.dtype) if needs_hidden else None, grad_up.to(up.dtype), grad_weights


def _forward(gate_up: Tensor, form: Gate) -> Tensor:
    return form.apply(gate_up)


def _backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, order: Tensor, form: Gate, needs_hidden: bool
) -> tuple[Any, ...]:
    """Written out, because autograd is off inside an op."""
    gate, up = form.halves(widen(gate_up))
    g, u = gate.clamp(max=form.limit), up.clamp(-form.limit, form.limit) + form.shift
    sigmoid, upstream = torch.sigmoid(g * (form.linear + form.cubic * g * g)), grad * scales[:, None]
    slope = sigmoid + g * sigmoid * (1 - sigmoid) * (form.linear + 3 * form.cubic * g * g)
    grad_gate_up, out = torch.empty_like(gate_up), g * sigmoid * u
    grad_gate, grad_up = form.halves(grad_gate_up)
    grad_gate.copy_((upstream * slope * u).masked_fill_(gate > form.limit, 0))
    grad_up.copy_((upstream * g * sigmoid).masked_fill_(up.abs() > form.limit, 0))
    grad_weights = torch.empty_like(scales).index_put_((order,), (out * grad).sum(1).to(scales.dtype))
    return (out * scales[:, None]).to(gate_up.dtype) if needs_hidden else None, grad_gate_up, grad_weights


def _few_rows(args: tuple[Any, ...]) -> tuple[Any, ...]:
    *tensors, order = (each[:37] for each in args[:4])
    return *tensors, torch.arange(len(order), dtype=order.dtype, device=order.device).roll(1), *args[4:]


# These take contiguous inputs. FORWARD follows the products that don't fuse the gate.
FORWARD = Kernel(_forward, Triton("trainboost_moe.kernels.gate:forward"), rows={0: 0})
# For hidden = scales * form.apply(gate_up), it returns hidden (if `needs_hidden`), the gradient of `gate_up`,
# and the gradient of `scales` in the slots' order.
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_moe.kernels.gate:backward"),
    Native(native.LIBRARY, native.gate_backward),
    rows=_few_rows,
)
