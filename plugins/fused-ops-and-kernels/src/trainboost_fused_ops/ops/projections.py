"""Linear layers with LoRA that read one input, as one autograd node. For each, with m the dropout mask, and s the
scale over (1 - dropout):

    h = s (m x) A^T       y = x W^T + bias + h B^T

    dh = s dy B           dB = dy^T h           dA = dh^T (m x)           dx = sum over layers of dy W + m (dh A)

Backward keeps h, the masks, and x or its recipe. No cast or dropped copy of x is kept, and no decoded weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.thin_products import CORRELATE, EXPAND, EXPAND_SUM, SHRINK, Masks, Tensors
from trainboost_kit.contracts.frozen import FrozenWeight
from trainboost_kit.kernels.ops import as_rows, cast, from_rows, matmul, product_dtype, without_autocast


class Projection(NamedTuple):
    """A frozen linear layer and its adapter."""

    weight: FrozenWeight
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    dropout: float


class Group(NamedTuple):
    """Projections of one rank, by field. `scales` allow for dropout. Without `weights`, they are adapters alone."""

    lora_as: Tensors
    lora_bs: Tensors
    keeps: Masks
    scales: tuple[float, ...]
    weights: Sequence[FrozenWeight] = ()
    biases: Sequence[Tensor | None] = ()

    def part(self, start: int, end: int) -> "Group":
        return Group._make([field[start:end] for field in self])

    def dense(self, index: int, dtype: torch.dtype) -> Tensor:
        tensors, decode = self.weights[index]
        return decode(tensors, dtype)

    def bases(self, rows: Tensor, dtype: torch.dtype) -> Tensors:
        rows = cast(rows, dtype)
        return tuple([matmul(rows, self.dense(i, dtype).t(), bias) for i, bias in enumerate(self.biases)])

    def thins(self, rows: Tensor, dtype: torch.dtype) -> Tensors:
        return SHRINK((rows,) * len(self.scales), self.keeps, self.lora_as, self.scales, False, dtype)

    def thin_gradients(self, grads: Tensors, dtype: torch.dtype) -> Tensors:
        return SHRINK(grads, (None,) * len(grads), self.lora_bs, self.scales, True, dtype)

    def adapter_gradients(self, inputs: Tensors, thins: Tensors, grads: Tensors, grad_thins: Tensors) -> list[Tensor]:
        """The gradients of the first A, the first B, the second A, and so on."""
        keeps = interleave(self.keeps, (None,) * len(grads))
        found = CORRELATE(interleave(inputs, grads), keeps, interleave(grad_thins, thins))
        factors = interleave(self.lora_as, self.lora_bs)
        return [cast(each, factor.dtype) for each, factor in zip(found, factors, strict=True)]

    def input_gradient(self, rows: Tensor, grads: Tensors, grad_thins: Tensors) -> Tensor:
        total = None
        for index in range(len(self.weights)):
            total = matmul(grads[index], self.dense(index, grads[index].dtype), total, total)
        out = total if total is not None and total.dtype == rows.dtype else rows.new_empty(rows.shape)
        return EXPAND_SUM(out, total, grad_thins, self.keeps, self.lora_as)


def dense_weight(weight: Tensor) -> FrozenWeight:
    return FrozenWeight((weight,), _cast_first)


def _cast_first(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return cast(tensors[0], dtype)


def interleave(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([each for pair in zip(first, second, strict=True) for each in pair])


def contiguous_rows(tensor: Tensor) -> Tensor:
    return as_rows(tensor.contiguous())


def can_group(projections: Sequence[Projection]) -> bool:
    first = projections[0].lora_a
    rank, dtype = first.shape[0], first.dtype
    return all(each.lora_a.shape[0] == rank and each.lora_a.dtype == each.lora_b.dtype == dtype for each in projections)


def make_group(projections: Sequence[Projection], keeps: Sequence[Tensor | None]) -> Group:
    weights, biases, lora_as, lora_bs, _, _ = zip(*projections, strict=True)
    scales = tuple([float(each.scale) / (1 - each.dropout) for each in projections])
    return Group(lora_as, lora_bs, tuple(keeps), scales, weights, biases)


def save(ctx: Any, x: Tensor, group: Group, *others: Tensor) -> None:
    """Weights go through `save_for_backward` too, so that sharding and offloading see them."""
    ctx.scales, ctx.decoders = group.scales, [(len(tensors), decode) for tensors, decode in group.weights]
    packed = [tensor for weight in group.weights for tensor in weight.tensors]
    recompute.save(ctx, x, *group.lora_as, *group.lora_bs, *group.keeps, *packed, *others)


def restore(ctx: Any) -> tuple[Tensor, Group, Tensors]:
    saved, count = recompute.restore(ctx), len(ctx.scales)
    weights, start = [], 1 + 3 * count
    for size, decode in ctx.decoders:
        weights.append(FrozenWeight(saved[start : start + size], decode))
        start += size
    lora_as, lora_bs, keeps = (saved[1 + i * count : 1 + (i + 1) * count] for i in range(3))
    return saved[0], Group(lora_as, lora_bs, keeps, ctx.scales, weights), saved[start:]


def project(x: Tensor, projections: Sequence[Projection]) -> Tensors:
    """Each projection's output. They must pass `can_group`, and have contiguous adapters. Not for torch.compile."""
    group = make_group(projections, [draw_mask(x, each.dropout, each.lora_a.dtype) for each in projections])
    dtypes = product_dtype(x), product_dtype(group.lora_as[0])
    return _apply(x, group, *dtypes, *interleave(group.lora_as, group.lora_bs))


def backward_pass(
    x: Tensor, group: Group, thins: Tensors, grads: Sequence[Tensor], need_x: bool
) -> tuple[Tensor | None, list[Tensor]]:
    rows, grads = contiguous_rows(x), tuple([contiguous_rows(grad) for grad in grads])
    grad_thins = group.thin_gradients(grads, thins[0].dtype)
    found = group.adapter_gradients((rows,) * len(grads), thins, grads, grad_thins)
    return from_rows(group.input_gradient(rows, grads, grad_thins), x) if need_x else None, found


class LoraProjections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dtype: torch.dtype, thin_dtype: torch.dtype, *_: Tensor) -> Tensors:
        rows = contiguous_rows(x)
        thins, outs = group.thins(rows, thin_dtype), group.bases(rows, dtype)
        ctx.set_materialize_grads(False)
        save(ctx, x, group, *thins)
        return tuple([from_rows(out, x) for out in EXPAND(outs, outs, thins, group.lora_bs)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, group, thins = restore(ctx)
        found: list[Tensor | None] = [None] * (2 * len(grads))
        used = [index for index, grad in enumerate(grads) if grad is not None]
        if not used:
            return None, None, None, None, *found
        if len(used) < len(grads):  # the adapter of an output that nobody read gets no gradient
            group = Group._make([tuple(field[index] for index in used) if field else () for field in group])
            thins = tuple(thins[index] for index in used)
        grad_x, adapters = _backward(x, group, thins, [grads[index] for index in used], ctx.needs_input_grad[0])
        for place, index in enumerate(used):
            found[2 * index : 2 * index + 2] = adapters[2 * place : 2 * place + 2]
        return grad_x, None, None, None, *found


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("Fused LoRA has no second derivative. Set 'fused_lora: false' to use create_graph=True.")


_apply, _backward = without_autocast(LoraProjections.apply), without_autocast(backward_pass)
