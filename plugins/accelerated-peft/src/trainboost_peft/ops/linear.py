"""A linear layer and an embedding on a frozen weight W:

    y = x W^T + b       dx = dy W       db = sum(dy)

Backward keeps only the packed tensors.
"""

import torch
from torch import Tensor

from trainboost_kit.kernels.op import Gradients, Op, StaticOp
from trainboost_kit.kernels.tensors import as_rows, cast, from_rows, product_dtype, require_floats
from trainboost_peft.ops.blocks import BlockWeight
from trainboost_peft.ops.packed import PackedWeight, require_features


def packed_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Computed in the dtype of `x`, or in autocast's."""
    require_floats(x=x)
    require_features(x, weight.in_features)
    device, dtype = x.device, product_dtype(x)
    for tensor in weight.tensors if bias is None else (*weight.tensors, bias):
        if tensor.device != device:
            raise ValueError(f"The input is on {device}, but the layer is on {tensor.device}.")
    return _packed_product(cast(x, dtype), None if bias is None else cast(bias, dtype), weight, True)


@StaticOp
def _packed_product(x: Tensor, bias: Tensor | None, weight: PackedWeight, transposes: bool) -> Tensor:
    return from_rows(weight.matmul_t(as_rows(x), bias) if transposes else weight.matmul(as_rows(x)), x)


@_packed_product.register_fake
def _(x: Tensor, weight: PackedWeight, transposes: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.out_features if transposes else weight.in_features)


@_packed_product.register_composite_backward
def _(grad: Tensor, weight: PackedWeight, transposes: bool, needs_x: bool, needs_bias: bool) -> Gradients:
    grad_x = _packed_product(grad, None, weight, not transposes) if needs_x else None
    return {"x": grad_x, "bias": as_rows(grad).sum(0) if needs_bias else None}


@Op
def packed_embedding(indices: Tensor, weight: BlockWeight, dtype: torch.dtype) -> Tensor:
    rows = weight.qweight.index_select(0, indices.flatten())
    dense = weight._replace(out_features=len(rows), qweight=rows).dequantize(dtype)
    return dense.view(*indices.shape, weight.in_features)


@packed_embedding.register_fake
def _(indices: Tensor, weight: BlockWeight, dtype: torch.dtype) -> Tensor:
    return weight.qweight.new_empty(*indices.shape, weight.in_features, dtype=dtype)
