"""Linear layers with LoRA on a few rows and with no gradient, as in generating, in one call of a CPU kernel.

Here the time goes to reading the weights, which BLAS would first copy, and to Python. A GPU uses the usual kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, is_traced, product_dtype

MOST_ROWS = 32

_DTYPES = native.LIBRARY.dtypes


class Layer(NamedTuple):
    """Computes `x weight^T + addend + scale (dropout(x) A^T) B^T`. `addend` is a bias, or has the result's shape."""

    weight: Tensor | None
    addend: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 0.0
    dropout: float = 0.0


def has_few_rows(x: Tensor) -> bool:
    """Whether `multiply` takes this input right now."""
    if torch.is_grad_enabled() or is_traced() or type(x) is not Tensor or not x.is_cpu or not x.ndim:
        return False
    return 0 < x.numel() <= MOST_ROWS * x.shape[-1] and runs_native(
        native.LIBRARY, x.device, {x.dtype, product_dtype(x)}
    )


def multiply(x: Tensor, layers: Sequence[Layer]) -> list[Tensor] | None:
    """Each layer's output, for an input that `has_few_rows`. None if the kernel can't read one of the tensors."""
    *rows, width = x.shape
    dtype, widths = product_dtype(x), [_output_width(layer, width) for layer in layers]
    if not all(widths):
        return None
    outs = [x.new_empty(*rows, each, dtype=dtype) for each in widths]
    dropout_masks = [draw_mask(x, layer.dropout, torch.bool) if layer.dropout else None for layer in layers]
    native.few_rows(x.contiguous(), outs, layers, dropout_masks)
    return outs


def _output_width(layer: Layer, inputs: int) -> int:
    """The layer's output width, or zero unless its tensors are plain and contiguous, and their shapes fit together."""
    weight, addend, lora_a, lora_b, _, _ = layer
    for each in (weight, addend, lora_a, lora_b):
        if each is not None and not (
            type(each) in PLAIN_TENSORS and each.dtype in _DTYPES and each.is_cpu and each.is_contiguous()
        ):
            return 0
    shapes: list[tuple[int, ...]] = [] if weight is None else [weight.shape]
    if lora_a is not None and lora_b is not None:
        shapes.append((lora_b.shape[0], lora_a.shape[1] if lora_a.shape[0] == lora_b.shape[1] else -1))
    outputs = shapes[0][0]
    fits = shapes[0] == shapes[-1] == (outputs, inputs) and (addend is None or addend.shape[-1] == outputs)
    return outputs if fits else 0
