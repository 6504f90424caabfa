"""A linear layer on the fastest product library. It keeps its input's recipe, and only if its weight trains."""

from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_kit.kernels.ops import as_rows, from_rows, matmul, product_dtype


def lean_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = product_dtype(weight)
    with torch.autocast(x.device.type, enabled=False):
        return _LeanLinear.apply(x, weight, bias, dtype)


class _LeanLinear(torch.autograd.Function):
    # Not a library op: it has no kernel of its own, and no use under the compiler.

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        recompute.save(ctx, x if ctx.needs_input_grad[1] else x.new_empty((*x.shape[:-1], 0)), weight)
        return from_rows(matmul(as_rows(x).to(dtype), weight.to(dtype).t(), bias), x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = recompute.restore(ctx)
        grad = as_rows(grads[0])
        need_x, need_weight, need_bias, _ = ctx.needs_input_grad
        return (
            from_rows(matmul(grad, weight.to(grad.dtype)), x) if need_x else None,
            matmul(grad.t(), as_rows(x).to(grad.dtype)) if need_weight else None,
            grad.sum(0) if need_bias else None,
            None,
        )
