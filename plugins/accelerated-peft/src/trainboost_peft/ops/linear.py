"""A linear layer on a packed weight W, which is frozen:

    y = x W^T + b       dx = dy W       db = sum(dy)

Each direction makes the dense W for as long as its product takes. Backward keeps only the packed tensors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost.kit import backends
from trainboost.kit.ops import as_rows, custom_op, from_rows, matmul, new_matrix, product_dtype, require_floats
from trainboost_peft.ops import codebook, gptq

FEW_ROWS = 16
"""Up to here, decoding is most of the work, and a kernel multiplies as it decodes."""

KERNELS = {"gptq": (gptq.DEQUANTIZE, gptq.MULTIPLY), "codebook": (codebook.DEQUANTIZE, codebook.MULTIPLY)}


class Packed(NamedTuple):
    """A weight. `settings` and `tensors` are the last arguments of its layout's kernels, which trust their shapes."""

    layout: str
    out_features: int
    in_features: int
    settings: list[int]
    tensors: list[Tensor]


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """Computed in the dtype of `x`, or in autocast's."""
    require_floats(x=x)
    if x.shape[-1] != weight.in_features:
        raise ValueError(f"The layer takes {weight.in_features} features, not {x.shape[-1]}.")
    if any(tensor.device != x.device for tensor in weight.tensors):
        raise ValueError(f"The input lies on {x.device}, but the layer on {weight.tensors[0].device}.")
    dtype = product_dtype(x)
    return _packed_product(x.to(dtype), None if bias is None else bias.to(dtype), False, *weight)


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    """The dense weight, `[out_features, in_features]`, with whichever strides suit the layout."""
    working = _working_dtype(weight.tensors[0].device, dtype)
    shape, is_transposed = (weight.out_features, weight.in_features), weight.layout == "gptq"
    out = new_matrix(weight.tensors[0], shape[::-1] if is_transposed else shape, working)
    KERNELS[weight.layout][0](out, *_kernel_arguments(weight))
    return (out.t() if is_transposed else out).to(dtype)


def _working_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The CPU kernels take float32 only."""
    is_plain_cpu = device.type == "cpu" and not backends.runs_triton(device)
    return torch.promote_types(dtype, torch.float32) if is_plain_cpu else dtype


def _kernel_arguments(weight: Packed) -> list[int | Tensor]:
    tensors = (t.to(_working_dtype(t.device, t.dtype)) if t.is_floating_point() else t for t in weight.tensors)
    return [*weight.settings, *(tensor.contiguous() for tensor in tensors)]


@custom_op
def _packed_product(
    x: Tensor,
    bias: Tensor | None,
    backward: bool,
    layout: str,
    out_features: int,
    in_features: int,
    settings: list[int],
    tensors: list[Tensor],
) -> Tensor:
    weight, rows = Packed(layout, out_features, in_features, settings, tensors), as_rows(x)
    working = _working_dtype(x.device, x.dtype)
    has_whole_blocks = layout != "codebook" or in_features % settings[0] == 0
    if len(rows) <= FEW_ROWS and has_whole_blocks and not backward:
        out = KERNELS[layout][1](rows.to(working), out_features, *_kernel_arguments(weight))
        return from_rows((out if bias is None else out.add_(bias)).to(x.dtype), x)
    dense = dequantize(weight, working)
    return from_rows(matmul(rows, dense if backward else dense.t(), bias), x)


@_packed_product.register_fake
def _(x: Tensor, bias: Tensor | None, backward: bool, layout: str, outputs: int, inputs: int, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], inputs if backward else outputs)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, ctx.is_backward, *ctx.description, tensors = inputs
    ctx.save_for_backward(*tensors)


def _gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    tensors, (need_x, need_bias) = list(ctx.saved_tensors), ctx.needs_input_grad[:2]
    grad_x = _packed_product(grad, None, not ctx.is_backward, *ctx.description, tensors) if need_x else None
    return grad_x, as_rows(grad).sum(0) if need_bias else None, *[None] * 5, [None] * len(tensors)


_packed_product.register_autograd(_gradient, setup_context=_setup)
