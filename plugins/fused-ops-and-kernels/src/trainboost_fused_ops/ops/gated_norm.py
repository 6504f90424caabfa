"""RMSNorm over groups of channels, with a SiLU gate before it (Mamba-2) or after it (the gated delta rule).

With s = silu(gate), and (a, b) = (s, 1) if the gate comes first and (1, s) otherwise:

    n = a x / rms(a x)        y = n w b

The gradient through the norm is that of rms_norm.py.
"""

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import recompute
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import as_rows, from_rows, require_floats, widen


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool) -> Tensor:
    """Each `group` channels are normalised together. The result has the dtype of `x`."""
    require_floats(x=x, gate=gate, weight=weight)
    if x.shape != gate.shape or weight.shape != x.shape[-1:] or len(weight) % group:
        raise ValueError("x and gate must have one shape, with a weight for each channel of whole groups.")
    options = group, float(eps), gates_first
    out = _gated_norm(x, gate, weight, *options)
    if recompute.is_enabled():  # the weight is copied, since sharding may release it
        recompute.offer(out, _gated_norm, (x, gate, weight.detach().clone()), *options)
    return out


def _normalised(x: Tensor, gate: Tensor, group: int, eps: float, gates_first: bool) -> tuple[Tensor, ...]:
    x, gate = (widen(each).unflatten(1, (-1, group)) for each in (x, gate))
    sigmoid = gate.sigmoid()
    silu, slope = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid))
    inner = x * silu if gates_first else x
    inverse_rms = torch.rsqrt(inner.square().mean(-1, keepdim=True) + eps)
    return inner * inverse_rms, inverse_rms, silu, slope


def _forward(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool) -> Tensor:
    normed, _, silu, _ = _normalised(x, gate, group, eps, gates_first)
    return ((normed if gates_first else normed * silu).flatten(1) * weight).to(x.dtype)


def _backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool, need_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    normed, inverse_rms, silu, slope = _normalised(x, gate, group, eps, gates_first)
    grad, weight = widen(grad).view_as(normed), weight.view(-1, group)
    gated = grad if gates_first else grad * silu
    inner = inverse_rms * (gated * weight - normed * (gated * weight * normed).mean(-1, keepdim=True))
    grad_x = inner * silu if gates_first else inner
    grad_gate = slope * (inner * x.reshape(inner.shape) if gates_first else grad * weight * normed)
    grad_weight = (gated * normed).sum(0).flatten() if need_weight else None
    return grad_x.flatten(1).to(x.dtype), grad_gate.flatten(1).to(gate.dtype), grad_weight


FORWARD = Kernel(
    _forward,
    Triton("trainboost_fused_ops.kernels.gated_norm:forward"),
    Native(native.LIBRARY, native.gated_norm_forward),
    rows={0: 0, 1: 0},
)
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_fused_ops.kernels.gated_norm:backward"),
    Native(native.LIBRARY, native.gated_norm_backward),
    rows={0: 0, 1: 0, 2: 0},
)


@StaticOp
def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool) -> Tensor:
    return from_rows(FORWARD(as_rows(x), as_rows(gate), weight.contiguous(), group, eps, gates_first), x)


@_gated_norm.register_backward
def _(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool, needs_weight: bool
) -> Gradients:
    inputs = as_rows(grad.contiguous()), as_rows(x), as_rows(gate), weight.contiguous()
    grad_x, grad_gate, grad_weight = BACKWARD(*inputs, group, eps, gates_first, needs_weight)
    return {"x": from_rows(grad_x, x), "gate": from_rows(grad_gate, x), "weight": grad_weight}
