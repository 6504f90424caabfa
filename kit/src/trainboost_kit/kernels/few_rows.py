"""Linear layers with LoRA on a few rows and with no gradient, as in generating, in one call of a CPU kernel.

Here the time goes to reading the weights, which BLAS would first copy. The kernel widens 16-bit weights in registers,
and sums in float32. A GPU uses the usual kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.kernels.int16 import DTYPES, LIBRARY
from trainboost_kit.kernels.native import contiguous_matrices
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, is_traced, product_dtype

MOST_ROWS = 32


class Layer(NamedTuple):
    """Computes `x weight^T + addend + scale ((mask x) A^T) B^T`. `addend` is a bias, or has the result's shape."""

    weight: Tensor | None
    addend: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 0.0
    mask: Tensor | None = None


def has_few_rows(x: Tensor, most: int = MOST_ROWS) -> bool:
    """Whether `multiply` takes this input right now."""
    if torch.is_grad_enabled() or is_traced() or type(x) is not Tensor or not x.is_cpu or not x.ndim:
        return False
    return 0 < x.numel() <= most * x.shape[-1] and runs_native(LIBRARY, x.device, {x.dtype, product_dtype(x)})


def multiply(x: Tensor, layers: Sequence[Layer], spare_threads: int = 0) -> list[Tensor] | None:
    """Each layer's output, for an input that `has_few_rows`. None if the kernel can't read one of the tensors."""
    *rows, width = x.shape
    is_half = getattr(layers[0].weight, "dtype", None) == torch.float16
    dtype, widths = product_dtype(x), [_output_width(layer, width, is_half) for layer in layers]
    if not all(widths):
        return None
    x, outs = x.contiguous(), [x.new_empty(*rows, each, dtype=dtype) for each in widths]
    matrices: list[Tensor | None] = []
    for out, layer in zip(outs, layers, strict=True):
        matrices += out, layer.weight, layer.addend, layer.lora_a, layer.lora_b, layer.mask
    arguments = contiguous_matrices([x]), contiguous_matrices(matrices), [layer.scale for layer in layers]
    LIBRARY.call("few_rows", *arguments, len(layers), is_half, spare_threads)
    return outs


def _output_width(layer: Layer, inputs: int, is_half: bool) -> int:
    """The layer's output width, or zero unless its tensors are plain and contiguous, and their shapes fit together."""
    weight, addend, lora_a, lora_b, _, _ = layer
    for each in (weight, addend, lora_a, lora_b):
        dtypes = {torch.float16} if is_half and each is weight else DTYPES
        if each is not None and not (
            type(each) in PLAIN_TENSORS and each.dtype in dtypes and each.is_cpu and each.is_contiguous()
        ):
            return 0
    shapes: list[tuple[int, ...]] = [] if weight is None else [weight.shape]
    if lora_a is not None and lora_b is not None:
        shapes.append((lora_b.shape[0], lora_a.shape[1] if lora_a.shape[0] == lora_b.shape[1] else -1))
    outputs = shapes[0][0]
    fits = shapes[0] == shapes[-1] == (outputs, inputs) and (addend is None or addend.shape[-1] == outputs)
    return outputs if fits else 0
