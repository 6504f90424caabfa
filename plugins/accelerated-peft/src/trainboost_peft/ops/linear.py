"""A linear layer on a packed weight W, which is frozen:

    y = x W^T + b       dx = dy W       db = sum(dy)

Each direction makes the dense W for as long as its product takes. Backward keeps only the packed tensors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels import backends
from trainboost_kit.kernels.ops import (
    as_rows,
    cast,
    custom_op,
    from_rows,
    is_traced,
    matmul,
    new_matrix,
    product_dtype,
    require_floats,
)
from trainboost_peft.ops import blocks, codebook, gptq

FEW_ROWS = 16
"""Up to here, decoding is most of the work, and a kernel multiplies as it decodes."""

KERNELS = {
    "gptq": (gptq.DEQUANTIZE, gptq.MULTIPLY),
    "codebook": (codebook.DEQUANTIZE, codebook.MULTIPLY),
    "blocks": (blocks.DEQUANTIZE, blocks.MULTIPLY),
}

_PLAIN = (Tensor, torch.nn.Parameter)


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
    device, dtype = x.device, product_dtype(x)
    for tensor in weight.tensors:
        if tensor.device != device:
            raise ValueError(f"The input lies on {device}, but the layer on {tensor.device}.")
    x, bias = cast(x, dtype), None if bias is None else cast(bias, dtype)
    # Tracers and tensor subclasses, such as streamed weights, must see the op.
    if is_traced() or not all(type(tensor) in _PLAIN for tensor in (x, *weight.tensors)):
        return _packed_product(x, bias, False, *weight)
    return _PackedLinear.apply(x, bias, False, weight)


def dequantize(weight: Packed, dtype: torch.dtype) -> Tensor:
    """The dense weight, `[out_features, in_features]`, with whichever strides suit the layout."""
    return decode(*weight, dtype)


def decode(
    layout: str, outputs: int, inputs: int, settings: Sequence[int], tensors: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """`dequantize`, from the fields of a `Packed`."""
    first, is_transposed = tensors[0], layout == "gptq"
    decoded_dtype = dtype if dtype == torch.bfloat16 else _working_dtype(first, dtype)
    out = new_matrix(first, (inputs, outputs) if is_transposed else (outputs, inputs), decoded_dtype)
    KERNELS[layout][0](out, *settings, *_kernel_tensors(tensors))
    return cast(out.t() if is_transposed else out, dtype)


@custom_op
def look_up(qweight: Tensor, indices: Tensor, width: int, settings: list[int], dtype: torch.dtype) -> Tensor:
    """Some rows of a weight in the "blocks" layout."""
    rows = qweight.index_select(0, indices.flatten())
    return decode("blocks", len(rows), width, settings, [rows], dtype).view(*indices.shape, width)


@look_up.register_fake
def _(qweight: Tensor, indices: Tensor, width: int, settings: list[int], dtype: torch.dtype) -> Tensor:
    return qweight.new_empty(*indices.shape, width, dtype=dtype)


def _working_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The CPU kernels' inputs are float32."""
    is_plain_cpu = like.is_cpu and not backends.runs_triton(like.device)
    return torch.promote_types(dtype, torch.float32) if is_plain_cpu else dtype


def _kernel_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    if tensors[0].is_cpu:
        tensors = [each.to(_working_dtype(each, each.dtype)) if each.is_floating_point() else each for each in tensors]
    return [tensor.contiguous() for tensor in tensors]


class _PackedLinear(torch.autograd.Function):
    """The op's gradient without the op's dispatch, which takes longer than a small layer's kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, backward: bool, weight: Packed) -> Tensor:
        ctx.is_backward, ctx.description = backward, weight[:4]
        ctx.save_for_backward(*weight.tensors)
        return _packed_product(x, bias, backward, *weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _gradient(ctx, grad)[:4]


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
    rows, working = as_rows(x), _working_dtype(x, x.dtype)
    has_whole_blocks = layout != "codebook" or in_features % settings[0] == 0
    # Where Triton has no tensor cores, its decoding and cuBLAS's product take the few rows too.
    if len(rows) <= FEW_ROWS and has_whole_blocks and not backward and backends.has_triton_tensor_cores(x.device):
        out = KERNELS[layout][1](rows.to(working), out_features, *settings, *_kernel_tensors(tensors))
        return from_rows((out if bias is None else out.add_(bias)).to(x.dtype), x)
    dense = decode(
        layout, out_features, in_features, settings, tensors, x.dtype if x.dtype == torch.bfloat16 else working
    )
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
