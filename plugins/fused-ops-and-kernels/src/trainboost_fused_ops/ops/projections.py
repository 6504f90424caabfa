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
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import as_rows, cast, from_rows, product_dtype

Addends = tuple[Tensor | None, ...]


class Projection(NamedTuple):
    """A frozen linear layer and its adapter."""

    weight: WeightFormat
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    dropout: float


class Group(NamedTuple):
    """Projections of one rank, by field. `scales` allow for dropout. Without `weights`, they are adapters alone."""

    lora_as: Tensors
    lora_bs: Tensors
    dropout_masks: Masks
    scales: tuple[float, ...]
    weights: tuple[WeightFormat, ...] = ()

    def part(self, which: slice) -> "Group":
        return Group._make([field[which] for field in self])

    def base_outputs(self, rows: Tensor, biases: Addends, dtype: torch.dtype) -> Tensors:
        rows = cast(rows, dtype)
        return tuple([weight.matmul_t(rows, bias) for weight, bias in zip(self.weights, biases, strict=True)])

    def low_ranks(self, rows: Tensor, dtype: torch.dtype) -> Tensors:
        return LORA_A_FORWARD((rows,) * len(self.scales), self.dropout_masks, self.lora_as, self.scales, False, dtype)

    def low_rank_gradients(self, grads: Tensors, dtype: torch.dtype) -> Tensors:
        return LORA_A_FORWARD(grads, (None,) * len(grads), self.lora_bs, self.scales, True, dtype)

    def adapter_gradients(
        self, inputs: Tensors, low_ranks: Tensors, grads: Tensors, grad_low_ranks: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradients of the As, and of the Bs."""
        masks = _interleave(self.dropout_masks, (None,) * len(grads))
        found = LORA_WEIGHT_GRAD(_interleave(inputs, grads), masks, _interleave(grad_low_ranks, low_ranks))
        return found[::2], found[1::2]

    def input_gradient(self, rows: Tensor, grads: Tensors, grad_low_ranks: Tensors) -> Tensor:
        total = None
        for weight, grad in zip(self.weights, grads, strict=False):
            total = weight.matmul(grad, total)
        out = total if total is not None and total.dtype == rows.dtype else rows.new_empty(rows.shape)
        return LORA_INPUT_GRAD(out, total, grad_low_ranks, self.dropout_masks, self.lora_as)


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([each for pair in zip(first, second, strict=True) for each in pair])


def contiguous_rows(tensor: Tensor) -> Tensor:
    return as_rows(tensor.contiguous())


def can_group(projections: Sequence[Projection]) -> bool:
    first = projections[0].lora_a
    rank, dtype = first.shape[0], first.dtype
    return all(each.lora_a.shape[0] == rank and each.lora_a.dtype == each.lora_b.dtype == dtype for each in projections)


def make_group(projections: Sequence[Projection], dropout_masks: Sequence[Tensor | None]) -> tuple[Group, Addends]:
    """The biases come apart, since backward doesn't need them."""
    weights, biases, lora_as, lora_bs, _, _ = zip(*projections, strict=True)
    scales = tuple([float(each.scale) / (1 - each.dropout) for each in projections])
    return Group(lora_as, lora_bs, tuple(dropout_masks), scales, weights), biases


def project(x: Tensor, projections: Sequence[Projection]) -> Tensors:
    """Each projection's output. They must pass `can_group`, and have contiguous adapters."""
    group, biases = make_group(projections, [draw_mask(x, each.dropout, each.lora_a.dtype) for each in projections])
    return apply_group(x, group, biases, product_dtype(x))


def apply_group(x: Tensor, group: Group, addends: Addends, dtype: torch.dtype) -> Tensors:
    """`addends` are the biases. For a group with no weights, they are the base layers' outputs."""
    return _lora_projections(x, group, addends, dtype, product_dtype(group.lora_as[0]), packed_x=recompute.pack(x))


@Op
def _lora_projections(
    x: Tensor, group: Group, addends: Any, dtype: torch.dtype, adapter_dtype: torch.dtype
) -> tuple[Tensors, Tensors]:
    rows = contiguous_rows(x)
    low_ranks = group.low_ranks(rows, adapter_dtype)
    if group.weights:
        outs = bases = group.base_outputs(rows, addends, dtype)
    else:
        bases = tuple(map(contiguous_rows, addends))
        outs = tuple(map(torch.empty_like, bases))
    return tuple([from_rows(out, x) for out in LORA_B_FORWARD(outs, bases, low_ranks, group.lora_bs)]), low_ranks


@_lora_projections.register_fake
def _(x: Tensor, group: Group, dtype: torch.dtype, adapter_dtype: torch.dtype) -> tuple[Tensors, Tensors]:
    outs = tuple(x.new_empty(*x.shape[:-1], each.shape[0], dtype=dtype) for each in group.lora_bs)
    return outs, tuple(new_rows(x, each.shape[0], adapter_dtype) for each in group.lora_as)


def new_rows(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(math.prod(x.shape[:-1]), width, dtype=dtype)


@_lora_projections.register_composite_backward
def _(grads: tuple[Any, ...], group: Group, packed_x: recompute.Packed, saved: Tensors, needs_x: bool) -> Gradients:
    """The adapter of an output that nothing read gets no gradient, as in stock. An opaque backward would give zeros."""
    x, used = recompute.unpack(packed_x), [index for index, grad in enumerate(grads) if grad is not None]
    if len(used) == len(grads):
        grad_x, grad_as, grad_bs = _lora_projections_backward(x, group, saved, grads, needs_x)
    else:
        *fields, low_ranks, used_grads = (each and tuple(each[i] for i in used) for each in (*group, saved, grads))
        grad_x, *found = _lora_projections_backward(x, Group._make(fields), low_ranks, used_grads, needs_x)
        grad_as, grad_bs = ([each[used.index(i)] if i in used else None for i in range(len(grads))] for each in found)
    return {"x": grad_x, "group": {"lora_as": grad_as, "lora_bs": grad_bs}, "addends": None if group.weights else grads}


@Op
def _lora_projections_backward(
    x: Tensor, group: Group, low_ranks: Tensors, grads: Tensors, needs_x: bool
) -> tuple[Tensor | None, Tensors, Tensors]:
    rows, grads = contiguous_rows(x), tuple(map(contiguous_rows, grads))
    grad_low_ranks = group.low_rank_gradients(grads, low_ranks[0].dtype)
    grad_as, grad_bs = group.adapter_gradients((rows,) * len(grads), low_ranks, grads, grad_low_ranks)
    return from_rows(group.input_gradient(rows, grads, grad_low_ranks), x) if needs_x else None, grad_as, grad_bs


@_lora_projections_backward.register_fake
def _(x: Tensor, group: Group, low_ranks: Tensors, needs_x: bool) -> tuple[Any, ...]:
    wide = torch.promote_types(low_ranks[0].dtype, torch.float32)
    found = (tuple(x.new_empty(each.shape, dtype=wide) for each in field) for field in (group.lora_as, group.lora_bs))
    return x.new_empty(x.shape) if needs_x else None, *found
