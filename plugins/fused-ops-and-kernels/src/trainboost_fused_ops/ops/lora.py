"""One adapter on one layer, as a library op. See projections.py for the mathematics."""

import math
from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.projections import Group, backward_pass, contiguous_rows, dense_weight
from trainboost_fused_ops.ops.thin_products import EXPAND
from trainboost_kit.kernels.ops import custom_op, from_rows, product_dtype, require_floats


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
    keep = draw_mask(x, dropout, lora_a.dtype)
    options = float(scale / (1 - dropout)), dtype, product_dtype(lora_a)
    return _lora(x, lora_a, lora_b, base_output, weight, bias, keep, *options)[0]


def _as_group(
    lora_a: Tensor, lora_b: Tensor, keep: Tensor | None, scale: float, weight: Tensor | None, bias: Tensor | None = None
) -> Group:
    base = () if weight is None else ([dense_weight(weight)], [bias])
    return Group((lora_a.contiguous(),), (lora_b.contiguous(),), (keep,), (scale,), *base)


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
    rows, group = contiguous_rows(x), _as_group(lora_a, lora_b, keep, scale, weight, bias)
    if base_output is None:
        outs = addends = group.bases(rows, dtype)
    else:
        addends = (contiguous_rows(base_output),)
        outs = (torch.empty_like(addends[0]),)
    thins = group.thins(rows, adapter_dtype)
    return from_rows(EXPAND(outs, addends, thins, group.lora_bs)[0], x), thins[0]


@_lora.register_fake
def _(x: Tensor, lora_a: Tensor, lora_b: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows, (width, rank), (dtype, adapter_dtype) = math.prod(x.shape[:-1]), lora_b.shape, others[-2:]
    return x.new_empty(*x.shape[:-1], width, dtype=dtype), x.new_empty(rows, rank, dtype=adapter_dtype)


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
    grad_x, found = backward_pass(x, _as_group(lora_a, lora_b, keep, scale, weight), (thin,), [grad], need_x)
    return x.new_empty(0) if grad_x is None else grad_x, found[0], found[1]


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
