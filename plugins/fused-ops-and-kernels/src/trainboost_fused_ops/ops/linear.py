"""Linear layers that read one input, on the fastest product. They save it, or its recipe, only if a weight trains."""

import torch
from torch import Tensor

from trainboost_fused_ops.ops import recompute
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import as_rows, cast, from_rows, is_emulated, matmul, product_dtype

_Tensors = tuple[Tensor, ...]
_Optionals = tuple[Tensor | None, ...]


def lean_linears(x: Tensor, weights: _Tensors, biases: _Optionals) -> _Tensors:
    """Each layer's output. The weights have one dtype, and all train or none does."""
    dtype, packed_x = product_dtype(weights[0]), recompute.pack(x) if weights[0].requires_grad else None
    if packed_x is x:
        x = packed_x = cast(x, dtype)  # as autocast saves it
    return _lean_linears(x, weights, biases, dtype, packed_x=packed_x)


@StaticOp
def _lean_linears(x: Tensor, weights: _Tensors, biases: _Optionals, dtype: torch.dtype) -> _Tensors:
    rows, layers = cast(as_rows(x), dtype), zip(weights, biases, strict=True)
    return tuple([from_rows(DenseWeight(weight).matmul_t(rows, bias), x) for weight, bias in layers])


@_lean_linears.register_backward
def _(
    grads: _Optionals,
    weights: _Tensors,
    dtype: torch.dtype,
    packed_x: recompute.Packed | None,
    needs_x: bool,
    needs_biases: tuple[bool | None, ...],
) -> Gradients:
    inputs = None if packed_x is None else cast(as_rows(recompute.unpack(packed_x)), dtype)
    total, grad_weights, grad_biases = None, [], []
    for grad, weight, needs_bias in zip(grads, weights, needs_biases, strict=True):
        rows = None if grad is None else as_rows(grad)  # None if nothing read that output
        grad_weights.append(None if rows is None or inputs is None else _weight_gradient(rows, inputs, weight))
        grad_biases.append(rows.sum(0) if rows is not None and needs_bias else None)
        if rows is not None and needs_x:
            total = DenseWeight(weight).matmul(rows, total)
    grad_x = None if total is None else from_rows(total, next(each for each in grads if each is not None))
    return {"x": grad_x, "weights": grad_weights, "biases": grad_biases}


def _weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """A CPU that emulates the products' dtype writes a float32 weight's gradient directly."""
    out = weight.new_empty(weight.shape) if is_emulated(grad.dtype, grad.device) else None
    return matmul(grad.t(), inputs, out=out)
