"""The short causal convolution of recurrent layers, with a filter for each channel. With `taps` from `Segments`:

    p[t] = bias + sum over j of weight[j] x[taps[t, j]]        y = p, or silu(p)

Backward recomputes p, and adds dp weight[j] to the gradient of each row that was read.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import unit_stride, widen


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial: Tensor | None, segments: Segments, has_silu: bool
) -> tuple[Tensor, Tensor]:
    """From `x [tokens, channels]` and `weight [channels, width]`, the output and the states after the kept tokens.

    A state is the last `[width - 1, channels]` inputs.
    """
    channels, width = weight.shape
    x = x if initial is None else torch.cat((initial.flatten(0, 1), x))
    if x.shape != (segments.initial * (width - 1) + len(segments.previous), channels):
        raise ValueError("The convolution needs a row for each token, and a filter for each channel.")
    # The kernels take the bias as the filters' last row.
    filters = widen(torch.cat((weight.t(), weight.new_zeros(1, channels) if bias is None else bias[None])))
    out = _convolution(x, filters.contiguous(), segments, has_silu)
    return out, _read(x, segments.kept_taps(width, x.device)) if len(segments.kept) else x[:0]


def _read(x: Tensor, taps: Tensor) -> Tensor:
    return x[taps].where(taps[..., None] >= 0, 0)


def _sums(x: Tensor, filters: Tensor, segments: Segments) -> Tensor:
    taps = segments.taps(len(filters) - 1, x.device)
    return sum((_read(x, column) * row for column, row in zip(taps.t(), filters, strict=False)), filters[-1])


def _forward(x: Tensor, filters: Tensor, segments: Segments, has_silu: bool) -> Tensor:
    sums = _sums(x, filters, segments)
    return (sums * sums.sigmoid() if has_silu else sums).to(x.dtype)


def _backward(
    grad: Tensor, x: Tensor, filters: Tensor, segments: Segments, has_silu: bool, need_filters: bool
) -> tuple[Tensor, Tensor | None]:
    grad, taps = widen(grad), segments.taps(len(filters) - 1, x.device).t()
    if has_silu:
        sigmoid = (sums := _sums(x, filters, segments)).sigmoid()
        grad = grad * sigmoid * (1 + sums * (1 - sigmoid))
    grad_x = grad.new_zeros(1 + len(x), x.shape[1])
    for column, row in zip(taps, filters, strict=False):
        grad_x.index_add_(0, column + 1, grad * row)
    if not need_filters:
        return grad_x[1:].to(x.dtype), None
    return grad_x[1:].to(x.dtype), torch.stack([*((_read(x, each) * grad).sum(0) for each in taps), grad.sum(0)])


def _check_arguments(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For first-use checks: a branch, and a document that is shorter than the filter."""
    at, previous = next(at for at, each in enumerate(args) if isinstance(each, Segments)), np.arange(37) - 1
    previous[[20, 35]] = 9, -1
    rows = (each.new_empty_strided((37, each.shape[1]), each.stride()) for each in args[: at - 1])
    return *rows, args[at - 1], Segments(previous), *args[at + 1 :]


FORWARD = Kernel(
    _forward,
    Triton("trainboost_fused_ops.kernels.convolution:forward"),
    Native(native.LIBRARY, native.convolution_forward),
    rows=_check_arguments,
)
BACKWARD = Kernel(
    _backward,
    Triton("trainboost_fused_ops.kernels.convolution:backward"),
    Native(native.LIBRARY, native.convolution_backward),
    rows=_check_arguments,
)


@Op
def _convolution(x: Tensor, filters: Tensor, segments: Segments, has_silu: bool) -> Tensor:
    return FORWARD(unit_stride(x), filters, segments, has_silu)


@_convolution.register_backward
def _(grad: Tensor, x: Tensor, filters: Tensor, segments: Segments, has_silu: bool, needs_filters: bool) -> Gradients:
    grad_x, grad_filters = BACKWARD(grad.contiguous(), unit_stride(x), filters, segments, has_silu, needs_filters)
    return {"x": grad_x, "filters": grad_filters}
