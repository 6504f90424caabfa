"""Rotary position embedding, in the half-split layout. With each vector's rotated part cut into halves:

    y1 = x1 cos1 - x2 sin1          y2 = x2 cos2 + x1 sin2

The map is linear, so the gradient is its transpose, and x need not be kept:

    dx1 = dy1 cos1 + dy2 sin2       dx2 = dy2 cos2 - dy1 sin1
"""

from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import custom_op, require_floats, unit_stride, widen


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate queries or keys of shape `[batch, heads, tokens, width]`.

    `cos` and `sin` are constants of shape `[batch or 1, tokens, rotated]`. The rest of the width passes through.
    """
    require_floats(x=x, cos=cos, sin=sin)
    if problem := misfit(x, cos, sin):
        raise ValueError(f"Can't rotate: {problem}.")
    return _rope(x.transpose(1, 2), cos, sin, False, torch.promote_types(x.dtype, cos.dtype)).transpose(1, 2)


def rope_pair(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rope` on both, as one autograd node. Neither may be a `misfit`."""
    dtypes = torch.promote_types(query.dtype, cos.dtype), torch.promote_types(key.dtype, cos.dtype)
    return _rope_pair(query, key, cos, sin, False, *dtypes)


def misfit(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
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


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    half = cos.shape[2] // 2
    x1, x2, rest = widen(x.transpose(1, 2)).tensor_split((half, 2 * half), dim=-1)
    cos1, cos2 = cos[:, :, None].chunk(2, dim=-1)
    sin1, sin2 = sin[:, :, None].chunk(2, dim=-1)
    if transposed:
        sin1, sin2 = -sin2, -sin1
    return torch.cat((x1 * cos1 - x2 * sin1, x2 * cos2 + x1 * sin2, rest), dim=-1).to(dtype).contiguous()


# Takes [batch, heads, tokens, width] with any strides, and gives [batch, tokens, heads, width].
ROTATE = Kernel(
    _rotate,
    rows={0: 2, 1: 1, 2: 1},
    triton="trainboost_fused_ops.kernels.rope:rotate",
    native=(native.LIBRARY, native.rope),
)


@custom_op
def _rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    return ROTATE(unit_stride(x).transpose(1, 2), cos.contiguous(), sin.contiguous(), transposed, dtype)


@_rope.register_fake
def _(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.transposed, _ = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(cos, sin)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _rope(grad, *ctx.saved_tensors, not ctx.transposed, ctx.dtype), None, None, None, None


_rope.register_autograd(_gradient, setup_context=_setup)


@custom_op
def _rope_pair(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype, key_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    angles = cos.contiguous(), sin.contiguous(), transposed
    query, key = ROTATE(unit_stride(query), *angles, dtype), ROTATE(unit_stride(key), *angles, key_dtype)
    return query.transpose_(1, 2), key.transpose_(1, 2)  # not views, so callers may change them in place


@_rope_pair.register_fake
def _(query: Tensor, key: Tensor, *others: Any) -> tuple[Tensor, ...]:
    pairs = zip((query.transpose(1, 2), key.transpose(1, 2)), others[-2:], strict=True)
    return tuple(x.new_empty(x.shape, dtype=dtype).transpose(1, 2) for x, dtype in pairs)


def _setup_pair(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, cos, sin, transposed, *_ = inputs
    ctx.options = not transposed, query.dtype, key.dtype
    ctx.save_for_backward(cos, sin)


def _pair_gradient(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
    return *_rope_pair(grad_query, grad_key, *ctx.saved_tensors, *ctx.options), *[None] * 5


_rope_pair.register_autograd(_pair_gradient, setup_context=_setup_pair)
