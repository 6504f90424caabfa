"""Rotary position embedding, in the half-split layout. With each vector's rotated part cut into halves:

    y1 = x1 cos1 - x2 sin1          y2 = x2 cos2 + x1 sin2

The map is linear, so the gradient is its transpose, and x need not be kept:

    dx1 = dy1 cos1 + dy2 sin2       dx2 = dy2 cos2 - dy1 sin1
"""

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import require_floats, unit_stride, widen

_Inputs = tuple[Tensor | None, ...]
"""None is the gradient of an output that nothing read."""
_Dtypes = tuple[torch.dtype, ...]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate queries or keys of shape `[batch, heads, tokens, width]`.

    `cos` and `sin` are constants of shape `[batch or 1, tokens, rotated]`. The rest of the width passes through.
    """
    require_floats(x=x, cos=cos, sin=sin)
    if problem := argument_problem(x, cos, sin):
        raise ValueError(f"Can't rotate: {problem}.")
    return _rope(cos, sin, (x,), (torch.promote_types(x.dtype, cos.dtype),), (x.dtype,), False)[0]


def rope_pair(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rope` on both, as one op. The caller checks them with `argument_problem`."""
    if query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3] or not key.numel():
        return rope(query, cos, sin), rope(key, cos, sin)
    dtypes = torch.promote_types(query.dtype, cos.dtype), torch.promote_types(key.dtype, cos.dtype)
    return _rope(cos, sin, (query, key), dtypes, (query.dtype, key.dtype), False)


def argument_problem(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """Why `rope` can't take these arguments, if it can't."""
    if x.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape:
        return "x must have four dimensions, and cos and sin the same three"
    if cos.shape[0] not in (1, x.shape[0]) or cos.shape[1] != x.shape[2]:
        return "cos and sin must have one row for each token"
    if cos.shape[2] % 2 or not 0 < cos.shape[2] <= x.shape[3]:
        return "the rotated width must be even, and at most the width of x"
    if cos.requires_grad or sin.requires_grad or not x.device == cos.device == sin.device:
        return "cos and sin must be constants on the device of x"
    return None


def _rotate_one(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    half = cos.shape[2] // 2
    x1, x2, rest = widen(x.transpose(1, 2)).tensor_split((half, 2 * half), dim=-1)
    cos1, cos2 = cos[:, :, None].chunk(2, dim=-1)
    sin1, sin2 = sin[:, :, None].chunk(2, dim=-1)
    if transposed:
        sin1, sin2 = -sin2, -sin1
    return torch.cat((x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, rest), dim=-1).to(dtype).contiguous()


def _rotate(xs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, transposed: bool, dtypes: _Dtypes) -> tuple[Tensor, ...]:
    outs = [_rotate_one(x, cos, sin, transposed, dtype) for x, dtype in zip(xs, dtypes, strict=True)]
    return tuple([out.transpose_(1, 2) for out in outs])  # in place, since a caller couldn't change a view in place


# Each x is [batch, heads, tokens, width] with its own heads and strides. In a result, a token's heads lie together.
ROTATE = Kernel(
    _rotate,
    Triton("trainboost_fused_ops.kernels.rope:rotate"),
    Native(native.LIBRARY, native.rope),
    rows={0: 2, 1: 1, 2: 1},
)


@StaticOp
def _rope(cos: Tensor, sin: Tensor, xs: _Inputs, dtypes: _Dtypes, x_dtypes: _Dtypes, transposed: bool) -> _Inputs:
    pairs = [(unit_stride(x), dtype) for x, dtype in zip(xs, dtypes, strict=True) if x is not None]
    used, dtypes = zip(*pairs, strict=True)
    outs = iter(ROTATE(used, cos.contiguous(), sin.contiguous(), transposed, dtypes))
    return tuple([None if x is None else next(outs) for x in xs])


@_rope.register_fake
def _(xs: _Inputs, dtypes: _Dtypes) -> _Inputs:
    return tuple(
        None if x is None else x.new_empty(x.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
        for x, dtype in zip(xs, dtypes, strict=True)
    )


@_rope.register_composite_backward
def _(grads: _Inputs, cos: Tensor, sin: Tensor, dtypes: _Dtypes, x_dtypes: _Dtypes, transposed: bool) -> Gradients:
    return {"xs": _rope(cos, sin, grads, x_dtypes, dtypes, not transposed)}
