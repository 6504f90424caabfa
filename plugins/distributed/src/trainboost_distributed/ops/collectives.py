"""Collectives that autograd can pass through. Every rank of the group must make the same calls, in the same order."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainboost_distributed.ranks import Group


def _all_reduced(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class CopyToGroup(torch.autograd.Function):
    """Identity in forward and all-reduce in backward: for the input of a column-parallel layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(grad, ctx.group), None


class ReduceFromGroup(torch.autograd.Function):
    """All-reduce in forward and identity in backward: for the output of a row-parallel layer."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return _all_reduced(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class AllToAll(torch.autograd.Function):
    """All-to-all over rows. Its gradient travels back, times `gradient_scale`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Group, gradient_scale: float
    ) -> Tensor:
        ctx.reverse, ctx.gradient_scale = (received, sent, group), gradient_scale
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.reverse).mul_(ctx.gradient_scale), None, None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    out = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
    return out


def keep_own(results: Sequence[Sequence[Tensor]], group: Group) -> tuple[Tensor, ...]:
    """Every rank has computed `results[r]` for each rank r, and keeps its own.

    Backward averages the gradients over the ranks, so that each has the gradients of all the results.
    """
    bounds = [0, *accumulate(map(len, results))]
    own = slice(bounds[group.rank()], bounds[group.rank() + 1])
    return _KeepOwn.apply(own, group, *(tensor for result in results for tensor in result))


class _KeepOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: slice, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.own, ctx.group, ctx.shapes = own, group, [tensor.shape for tensor in tensors]
        return tuple(tensor.clone() for tensor in tensors[own])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        sizes = [shape.numel() for shape in ctx.shapes]
        flat = grads[0].new_zeros(sum(sizes), dtype=torch.promote_types(grads[0].dtype, torch.float32))
        parts = [part.view(shape) for part, shape in zip(flat.split(sizes), ctx.shapes, strict=True)]
        for part, grad in zip(parts[ctx.own], grads, strict=True):
            part.copy_(grad)
        dist.all_reduce(flat.div_(ctx.group.size()), group=ctx.group)
        return None, None, *parts
