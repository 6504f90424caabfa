"""RMSNorm.

    r = (mean(x^2) + eps)^(-1/2)      n = r x      y = n (offset + w)

With g = dy (offset + w):

    dx = r (g - n mean(g n))          dw = sum over rows of dy n

Backward recomputes r, since it must read x anyway.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import recompute
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.first_use import LEADING
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import as_rows, from_rows, require_floats, widen


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """Normalise the last dimension in float32, and scale by `offset + weight`. Gemma's offset is 1.

    The result's `dtype` defaults to that of `x * weight`.
    """
    require_floats(x=x, weight=weight)
    if weight.shape != x.shape[-1:] or weight.device != x.device:
        raise ValueError(f"weight must have shape ({x.shape[-1]},) and lie on {x.device}, like the rows of x.")
    return unchecked_rms_norm(x, weight, float(eps), float(offset), dtype or torch.promote_types(x.dtype, weight.dtype))


def unchecked_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """For a caller that has made the checks of `rms_norm`."""
    out = _rms_norm(x, weight, eps, offset, dtype)
    if recompute.is_enabled():
        # Sharding may have released the weight before the next layer's backward uses the recipe.
        kept = weight.detach().clone() if dist.is_available() and dist.is_initialized() else weight
        recompute.offer(out, _rms_norm, (x, kept), eps, offset, dtype)
    return out


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = widen(x)
    inverse_rms = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * inverse_rms, inverse_rms


def _forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    return (_normalise(x, eps)[0] * (offset + widen(weight))).to(dtype)


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor | None]:
    (normed, inverse_rms), grad = _normalise(x, eps), grad.reshape(x.shape)
    scaled = grad * (offset + widen(weight))
    grad_x = inverse_rms * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), as_rows(grad * normed).sum(0) if need_weight else None


# `x` and `grad` are each contiguous, or else a matrix whose rows are. The results have the shape of `x`.
FORWARD = Kernel(
    _forward,
    Triton("trainboost_fused_ops.kernels.rms_norm:forward"),
    Native(native.LIBRARY, native.rms_norm_forward),
    rows={0: LEADING},
)
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_fused_ops.kernels.rms_norm:backward"),
    Native(native.LIBRARY, native.rms_norm_backward),
    rows={0: LEADING, 1: LEADING},
)


def _readable(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.ndim > 1 else as_rows(x)


@StaticOp
def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    rows = _readable(x)
    out = FORWARD(rows, weight.contiguous(), eps, offset, dtype)
    return out if rows is x else from_rows(out, x)


@_rms_norm.register_fake
def _(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@_rms_norm.register_backward
def _(grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, needs_weight: bool) -> Gradients:
    grad, rows = _readable(grad), _readable(x)
    grad_x, grad_weight = BACKWARD(grad, rows, weight.contiguous(), eps, offset, needs_weight)
    return {"x": grad_x if rows is x else from_rows(grad_x, x), "weight": grad_weight}
