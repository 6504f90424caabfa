"""LoRA, added straight into the base layer's output. With m the dropout mask, and s the scale over (1 - dropout):

    h = s (m x) A^T       y = base + h B^T

    dh = s dy B           dB = dy^T h           dA = dh^T (m x)           dx = m (dh A) [+ dy W]

Backward keeps h, the mask, and x or its recipe. No cast or dropped copy of x is kept.
"""

from typing import Any

import torch
from torch import Tensor

from trainboost.kit.ops import as_rows, custom_op, from_rows, matmul, product_dtype, require_floats
from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.thin_products import CORRELATE, EXPAND, SHRINK


def add_lora(
    base_output: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float = 1.0, *, dropout: float = 0.0
) -> Tensor:
    """`base_output + scale * dropout(x) @ lora_a.T @ lora_b.T`, for any base layer. It has `base_output`'s dtype."""
    if base_output.shape != (*x.shape[:-1], lora_b.shape[0]) or base_output.device != x.device:
        raise ValueError(f"base_output must have shape {(*x.shape[:-1], lora_b.shape[0])} and lie on {x.device}.")
    return _apply(x, lora_a, lora_b, base_output, None, None, base_output.dtype, scale, dropout)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float = 1.0,
    *,
    dropout: float = 0.0,
) -> Tensor:
    """`add_lora(linear(x, weight, bias), ...)`. With a frozen base, both directions write one buffer, not two."""
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return add_lora(torch.nn.functional.linear(x, weight, bias), x, lora_a, lora_b, scale, dropout=dropout)
    if weight.shape[0] != lora_b.shape[0]:
        raise ValueError(f"lora_b must have {weight.shape[0]} rows, like weight.")
    return _apply(x, lora_a, lora_b, None, weight, bias, product_dtype(weight), scale, dropout)


def _apply(
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    base_output: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    scale: float,
    dropout: float,
) -> Tensor:
    require_floats(x=x, lora_a=lora_a, lora_b=lora_b)
    if lora_a.shape != (lora_b.shape[1], x.shape[-1]) or not x.device == lora_a.device == lora_b.device:
        raise ValueError(f"lora_a must have shape {(lora_b.shape[1], x.shape[-1])}, and both must lie on {x.device}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
    if not dtype.is_floating_point:
        raise ValueError(f"The base must hold floating-point numbers, not {dtype}.")
    keep = _draw_mask(x, dropout, lora_a.dtype) if dropout else None
    options = float(scale / (1 - dropout)), dtype, product_dtype(lora_a)
    return _lora(x, lora_a, lora_b, base_output, weight, bias, keep, *options)[0]


def _draw_mask(x: Tensor, dropout: float, dtype: torch.dtype) -> Tensor:
    """Draw as `nn.Dropout` does on `x.to(dtype)`, so that one seed gives stock's mask and checkpointing replays it."""
    if x.device.type == "cpu":
        return torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout)
    return torch.native_dropout(torch.empty_like(x, dtype=dtype), dropout, True)[1]


def _mask_rows(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else as_rows(keep).contiguous()


@custom_op
def _lora(
    x: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    base_output: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    keep: Tensor | None,
    scale: float,
    dtype: torch.dtype,
    adapter_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    rows = as_rows(x)
    if weight is not None:
        out = addend = matmul(rows.to(dtype), weight.to(dtype).t(), bias)
    else:
        assert base_output is not None
        addend = as_rows(base_output)
        out = addend.new_empty(addend.shape)
    thin = SHRINK(rows, _mask_rows(keep), lora_a, scale, adapter_dtype)
    return from_rows(EXPAND(out, addend, thin, None, lora_b.t()), x), thin


@_lora.register_fake
def _(x: Tensor, lora_a: Tensor, lora_b: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (width, rank), (dtype, adapter_dtype) = lora_b.shape, others[-2:]
    return x.new_empty(*x.shape[:-1], width, dtype=dtype), x.new_empty(x.shape[:-1].numel(), rank, dtype=adapter_dtype)


@custom_op
def _lora_backward(
    grad: Tensor,
    x: Tensor,
    thin: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    weight: Tensor | None,
    keep: Tensor | None,
    scale: float,
    need_x: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, rows, keep = as_rows(grad), as_rows(x), _mask_rows(keep)
    grad_thin = SHRINK(grad, None, lora_b.t(), scale, thin.dtype)
    grad_b = CORRELATE(grad, None, thin).t().contiguous().to(lora_b.dtype)
    grad_a = CORRELATE(rows, keep, grad_thin).contiguous().to(lora_a.dtype)
    if not need_x:
        return x.new_empty(0), grad_a, grad_b
    addend = None if weight is None else matmul(grad, weight.to(grad.dtype)).to(x.dtype)
    out = rows.new_empty(rows.shape) if addend is None else addend
    return from_rows(EXPAND(out, addend, grad_thin, keep, lora_a), x), grad_a, grad_b


@_lora_backward.register_fake
def _(grad: Tensor, x: Tensor, thin: Tensor, lora_a: Tensor, lora_b: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape if others[-1] else 0), lora_a.new_empty(lora_a.shape), lora_b.new_empty(lora_b.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, lora_a, lora_b, _, weight, _, keep, ctx.scale, *_ = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    recompute.save(ctx, x, output[1], lora_a, lora_b, weight, keep)


def _gradient(ctx: Any, grad: Tensor | None, unused: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 10
    need_x, _, _, need_base = ctx.needs_input_grad[:4]
    grad_x, grad_a, grad_b = _lora_backward(grad, *recompute.restore(ctx), ctx.scale, need_x)
    return grad_x if need_x else None, grad_a, grad_b, grad if need_base else None, *[None] * 6


_lora.register_autograd(_gradient, setup_context=_setup)
