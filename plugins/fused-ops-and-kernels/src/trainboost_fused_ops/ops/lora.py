"""One adapter on one layer, with its arguments checked. See projections.py for the mathematics."""

import torch
from torch import Tensor

from trainboost_fused_ops.ops.projections import Group, apply_group
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels.tensors import product_dtype, require_floats


def add_lora(
    base_output: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float = 1.0, *, dropout: float = 0.0
) -> Tensor:
    """`base_output + scale * dropout(x) @ lora_a.T @ lora_b.T`, for any base layer. It has `base_output`'s dtype."""
    if base_output.shape != (*x.shape[:-1], lora_b.shape[0]) or base_output.device != x.device:
        raise ValueError(f"base_output must have shape {(*x.shape[:-1], lora_b.shape[0])} and lie on {x.device}.")
    group = _checked_group(x, base_output, lora_a, lora_b, scale, dropout)
    return apply_group(x, group, (base_output,), (dropout,), base_output.dtype)[0]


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
    if weight.requires_grad or (bias is not None and bias.requires_grad) or is_in_functorch():  # vmap hides those
        return add_lora(torch.nn.functional.linear(x, weight, bias), x, lora_a, lora_b, scale, dropout=dropout)
    if weight.shape[0] != lora_b.shape[0]:
        raise ValueError(f"lora_b must have {weight.shape[0]} rows, like weight.")
    group = _checked_group(x, weight, lora_a, lora_b, scale, dropout, (DenseWeight(weight),))
    return apply_group(x, group, (bias,), (dropout,), product_dtype(weight))[0]


def _checked_group(
    x: Tensor,
    base: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    scale: float,
    dropout: float,
    weights: tuple[DenseWeight, ...] = (),
) -> Group:
    require_floats(x=x, base=base, lora_a=lora_a, lora_b=lora_b)
    if lora_a.shape != (lora_b.shape[1], x.shape[-1]) or not x.device == lora_a.device == lora_b.device:
        raise ValueError(f"lora_a must have shape {(lora_b.shape[1], x.shape[-1])}, and both must lie on {x.device}.")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
    return Group((lora_a.contiguous(),), (lora_b.contiguous(),), (float(scale / (1 - dropout)),), weights)
