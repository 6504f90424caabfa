"""LoRA's products, in which one side is only as wide as the rank. Each kernel takes several adapters of one rank.

Arguments are tuples with an entry for each adapter, and every tensor is contiguous. `low_ranks` are `[rows, rank]`, and
the products are taken in their dtype. A dropout mask is a boolean tensor with the shape of the input, or None.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.compat.torch import tree_map_only
from trainboost_kit.kernels.backends import CUBLAS, Kernel, Native, Triton
from trainboost_kit.kernels.first_use import Rows
from trainboost_kit.kernels.tensors import matmul, widen

Tensors = tuple[Tensor, ...]
Masks = tuple[Tensor | None, ...]


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x.where(mask, 0)


def _add_update(out: Tensor, addend: Tensor | None, low_rank: Tensor, mask: Tensor | None, factor: Tensor) -> Tensor:
    """`out = addend + mask * (low_rank @ factor)`"""
    if mask is None and out.dtype == low_rank.dtype and (addend is None or addend.dtype == out.dtype):
        return matmul(low_rank, factor.to(low_rank.dtype), addend, out)
    update = _masked(matmul(low_rank, factor.to(low_rank.dtype)), mask)
    return out.copy_(update) if addend is None else torch.add(addend, update, out=out)


def lora_a_forward(
    inputs: Tensors, dropout_masks: Masks, factors: Tensors, scales: tuple[float, ...], is_b: bool, dtype: torch.dtype
) -> Tensors:
    """`scale * (mask * input) @ A^T`. With `is_b` it multiplies by B instead, which is B's backward."""
    return tuple(
        matmul(_masked(x, mask).to(dtype), (factor if is_b else factor.t()).to(dtype), scale=scale)
        for x, mask, factor, scale in zip(inputs, dropout_masks, factors, scales, strict=True)
    )


def lora_b_forward(outs: Tensors, addends: Tensors, low_ranks: Tensors, lora_bs: Tensors) -> Tensors:
    """`out = addend + low_rank @ B^T`. An `out` may be its `addend`."""
    for out, addend, low_rank, lora_b in zip(outs, addends, low_ranks, lora_bs, strict=True):
        _add_update(out, addend, low_rank, None, lora_b.t())
    return outs


def lora_input_grad(
    out: Tensor, addend: Tensor | None, low_ranks: Tensors, dropout_masks: Masks, lora_as: Tensors
) -> Tensor:
    """`out = addend + the sum of mask * (low_rank @ A)`. `out` may be `addend`."""
    if len(low_ranks) > 1 and all(mask is None for mask in dropout_masks):  # one product serves them all
        return _add_update(out, addend, torch.cat(low_ranks, 1), None, torch.cat(lora_as))
    for low_rank, mask, lora_a in zip(low_ranks, dropout_masks, lora_as, strict=True):
        addend = _add_update(out, addend, low_rank, mask, lora_a)
    return out


def lora_weight_grad(inputs: Tensors, dropout_masks: Masks, low_ranks: Tensors) -> Tensors:
    """`low_rank^T @ (mask * input)`, in at least float32. The results alternate between the shapes of A and B."""
    products = (
        widen(matmul(low_rank.t(), _masked(x, mask).to(low_rank.dtype)))
        for x, mask, low_rank in zip(inputs, dropout_masks, low_ranks, strict=True)
    )
    return tuple(each.t().contiguous() if i % 2 else each for i, each in enumerate(products))


def _weight_grad_check_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the first-use check: enough rows that the kernel's loop runs more often than its pipeline has stages."""
    _, _, (low_rank, *_) = args
    rows = torch.arange(389 if low_rank.itemsize == 2 else 101, device=low_rank.device)
    return tree_map_only(Tensor, lambda x: x[rows % len(x)], args)


def _kernel(reference: Callable[..., Any], rows: Rows) -> Kernel[..., Any]:
    """The launchers have the name of their reference."""
    triton = Triton(f"trainboost_fused_ops.kernels.lora_products:{reference.__name__}")
    return Kernel(reference, CUBLAS, triton, Native(native.LIBRARY, getattr(native, reference.__name__)), rows=rows)


LORA_A_FORWARD = _kernel(lora_a_forward, rows=dict.fromkeys(range(2), 0))
LORA_B_FORWARD = _kernel(lora_b_forward, rows=dict.fromkeys(range(3), 0))
LORA_INPUT_GRAD = _kernel(lora_input_grad, rows=dict.fromkeys(range(4), 0))
LORA_WEIGHT_GRAD = _kernel(lora_weight_grad, rows=_weight_grad_check_arguments)
