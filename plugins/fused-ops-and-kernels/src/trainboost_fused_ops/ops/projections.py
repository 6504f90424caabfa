"""Linear layers with LoRA that read one input, as one op. For each, with m the dropout mask, and s the scale over
(1 - dropout):

    h = s (m x) A^T       y = x W^T + bias + h B^T

    dh = s dy B           dB = dy^T h           dA = dh^T (m x)           dx = sum over layers of dy W + m (dh A)

Backward saves the low-rank activations h, the masks, and x or its recipe. It saves no cast or dropped copy of x, and no
dequantized weight.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.lora_products import (
    LORA_A_FORWARD,
    LORA_B_FORWARD,
    LORA_INPUT_GRAD,
    LORA_WEIGHT_GRAD,
    Masks,
    Tensors,
)
from trainboost_kit.contracts.frozen import WeightFormat
from trainboost_kit.kernels.op import Gradients, Op, StaticOp
from trainboost_kit.kernels.tensors import cast, from_rows, product_dtype

Addends = tuple[Tensor | None, ...]


class Group(NamedTuple):
    """Projections by field. Their adapters are contiguous, and have one rank and dtype."""

    lora_as: Tensors
    lora_bs: Tensors
    scales: tuple[float, ...]
    """Each over (1 - dropout)."""
    weights: tuple[WeightFormat, ...] = ()
    """Without them, the group is adapters alone."""


def project(x: Tensor, group: Group, biases: Addends, dropouts: Sequence[float]) -> Tensors:
    """Each projection's output. The caller has checked that x fits them."""
    return apply_group(x, group, biases, dropouts, product_dtype(x))


def apply_group(x: Tensor, group: Group, addends: Addends, dropouts: Sequence[float], dtype: torch.dtype) -> Tensors:
    """`addends` are the biases. For a group with no weights, they are the base layers' outputs."""
    first = group.lora_as[0]
    masks = tuple([draw_mask(x, dropout, first.dtype) if dropout else None for dropout in dropouts])
    return _lora_projections(x, group, masks, addends, dtype, product_dtype(first), packed_x=recompute.pack(x))


def contiguous_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def adapter_gradients(
    inputs: Tensors, masks: Masks, low_ranks: Tensors, grads: Tensors, grad_low_ranks: Tensors
) -> tuple[Tensors, Tensors]:
    """The gradients of the As, and of the Bs."""
    no_masks = (None,) * len(masks)
    found = LORA_WEIGHT_GRAD(
        _interleave(inputs, grads), _interleave(masks, no_masks), _interleave(grad_low_ranks, low_ranks)
    )
    return found[::2], found[1::2]


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return sum(zip(first, second, strict=True), ())


def input_gradient(
    x: Tensor, weights: Sequence[WeightFormat], lora_as: Tensors, masks: Masks, grads: Tensors, grad_low_ranks: Tensors
) -> Tensor:
    total = None
    for weight, grad in zip(weights, grads, strict=False):
        total = weight.matmul(grad, total)
    out = total if total is not None and total.dtype == x.dtype else x.new_empty(grads[0].shape[0], x.shape[-1])
    return from_rows(LORA_INPUT_GRAD(out, total, grad_low_ranks, masks, lora_as), x)


@StaticOp
def _lora_projections(
    x: Tensor, group: Group, masks: Masks, addends: Any, dtype: torch.dtype, adapter_dtype: torch.dtype
) -> tuple[Tensors, Tensors]:
    (lora_as, lora_bs, scales, weights), rows = group, contiguous_rows(x)
    low_ranks = LORA_A_FORWARD((rows,) * len(scales), masks, lora_as, scales, False, adapter_dtype)
    if weights:
        rows = cast(rows, dtype)
        outs = bases = tuple([weight.matmul_t(rows, bias) for weight, bias in zip(weights, addends, strict=True)])
    else:
        bases = tuple(map(contiguous_rows, addends))
        outs = tuple(map(torch.empty_like, bases))
    return tuple([from_rows(out, x) for out in LORA_B_FORWARD(outs, bases, low_ranks, lora_bs)]), low_ranks


@_lora_projections.register_fake
def _(x: Tensor, group: Group, dtype: torch.dtype, adapter_dtype: torch.dtype) -> tuple[Tensors, Tensors]:
    outs = tuple(x.new_empty(*x.shape[:-1], each.shape[0], dtype=dtype) for each in group.lora_bs)
    return outs, tuple(new_rows(x, each.shape[0], adapter_dtype) for each in group.lora_as)


def new_rows(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(math.prod(x.shape[:-1]), width, dtype=dtype)


@_lora_projections.register_composite_backward
def _(
    grads: tuple[Any, ...], group: Group, masks: Masks, packed_x: recompute.Packed, saved: Tensors, needs_x: bool
) -> Gradients:
    """The adapter of an output that nothing read gets no gradient, as in stock. An opaque backward would give zeros."""
    x, used = recompute.unpack(packed_x), [index for index, grad in enumerate(grads) if grad is not None]
    if len(used) == len(grads):
        grad_x, grad_as, grad_bs = _lora_projections_backward(x, group, masks, saved, grads, needs_x)
    else:
        parts = [each and tuple(each[i] for i in used) for each in (*group, masks, saved, grads)]
        grad_x, *found = _lora_projections_backward(x, Group._make(parts[:-3]), *parts[-3:], needs_x)
        grad_as, grad_bs = ([each[used.index(i)] if i in used else None for i in range(len(grads))] for each in found)
    return {"x": grad_x, "group": {"lora_as": grad_as, "lora_bs": grad_bs}, "addends": None if group.weights else grads}


@Op
def _lora_projections_backward(
    x: Tensor, group: Group, masks: Masks, low_ranks: Tensors, grads: Tensors, needs_x: bool
) -> tuple[Tensor | None, Tensors, Tensors]:
    (lora_as, lora_bs, scales, weights), grads = group, tuple(map(contiguous_rows, grads))
    grad_low_ranks = LORA_A_FORWARD(grads, (None,) * len(grads), lora_bs, scales, True, low_ranks[0].dtype)
    grad_as, grad_bs = adapter_gradients((contiguous_rows(x),) * len(grads), masks, low_ranks, grads, grad_low_ranks)
    return input_gradient(x, weights, lora_as, masks, grads, grad_low_ranks) if needs_x else None, grad_as, grad_bs


@_lora_projections_backward.register_fake
def _(x: Tensor, group: Group, low_ranks: Tensors, needs_x: bool) -> tuple[Any, ...]:
    wide = torch.promote_types(low_ranks[0].dtype, torch.float32)
    found = (tuple(x.new_empty(each.shape, dtype=wide) for each in field) for field in (group.lora_as, group.lora_bs))
    return x.new_empty(x.shape) if needs_x else None, *found
