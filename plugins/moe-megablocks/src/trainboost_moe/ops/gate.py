"""The gate between an expert's two products. One form covers SwiGLU, tanh GeGLU and gpt-oss's clamped variant:

g = min(gate, limit)        u = clamp(up, -limit, limit) + shift        out = g sigmoid(g (linear + cubic g^2)) u
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost.kit.backends import Kernel
from trainboost.kit.ops import widen
from trainboost_moe import native


class Gate(NamedTuple):
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False
    """Whether gate and up alternate along a row. Otherwise each is one half of it."""

    def apply(self, both: Tensor) -> Tensor:
        wide = widen(both)
        gate, up = (wide[:, ::2], wide[:, 1::2]) if self.interleaved else wide.chunk(2, dim=1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit) + self.shift
        return (gate * torch.sigmoid(gate * (self.linear + self.cubic * gate * gate)) * up).to(both.dtype)


SWIGLU = Gate()
GEGLU = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def _backward(grad: Tensor, both: Tensor, scales: Tensor, form: Gate, again: bool = True) -> tuple[Any, ...]:
    with torch.enable_grad():
        leaf = widen(both).detach().requires_grad_()
        out = form.apply(leaf)
    (grad_both,) = torch.autograd.grad(out, leaf, grad * scales[:, None])
    out = out.detach()
    return (out * scales[:, None]).to(both.dtype) if again else None, grad_both.to(both.dtype), (out * grad).sum(1)


# Inputs are contiguous. This one is for products that don't have the gate inside.
FORWARD: Kernel[..., Tensor] = Kernel(
    lambda both, form: form.apply(both), rows={0: 0}, triton="trainboost_moe.kernels.gate:forward"
)
# For `scales * form.apply(both)`: that value if it is wanted `again`, and the gradients of `both` and `scales`.
BACKWARD: Kernel[..., tuple[Any, ...]] = Kernel(
    _backward,
    rows={0: 0, 1: 0, 2: 0},
    triton="trainboost_moe.kernels.gate:backward",
    native=(native.LIBRARY, native.gate_backward),
)
