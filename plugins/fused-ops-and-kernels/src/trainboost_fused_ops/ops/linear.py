"""A linear layer on the fastest BLAS. It saves its input, or the recipe for it, only if its weight trains."""

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import as_rows, from_rows, matmul, product_dtype


def lean_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    packed_x = recompute.pack(x) if weight.requires_grad else None
    return _lean_linear(x, weight, bias, product_dtype(weight), packed_x=packed_x)


@Op
def _lean_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return from_rows(matmul(as_rows(x).to(dtype), weight.to(dtype).t(), bias), x)


@_lean_linear.register_backward
def _(grad: Tensor, weight: Tensor, packed_x: recompute.Packed | None, needs_x: bool, needs_bias: bool) -> Gradients:
    rows = as_rows(grad)
    return {
        "x": from_rows(matmul(rows, weight.to(grad.dtype)), grad) if needs_x else None,
        "weight": None if packed_x is None else matmul(rows.t(), as_rows(recompute.unpack(packed_x)).to(grad.dtype)),
        "bias": rows.sum(0) if needs_bias else None,
    }
