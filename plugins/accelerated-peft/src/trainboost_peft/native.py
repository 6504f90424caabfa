"""Launchers for the CPU kernels in csrc/. Each has the signature of its reference in ops/."""

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary

# Only a decoded weight may be bfloat16.
LIBRARY = NativeLibrary("trainboost_peft", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))


def gptq_dequantize(out: Tensor, *layer: int | Tensor) -> Tensor:
    LIBRARY.call("gptq_dequantize", [out], *_gptq_layer(layer))
    return out


def gptq_multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    out = x.new_empty(len(x), width)
    LIBRARY.call("gptq_multiply", out, x, x.stride(0), *x.shape, *_gptq_layer(layer))
    return out


def codebook_dequantize(out: Tensor, *layer: int | Tensor) -> Tensor:
    LIBRARY.call("codebook_dequantize", [out.view(1, -1)], *_with_nulls(layer))
    return out


def codebook_multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    out = x.new_empty(len(x), width)
    LIBRARY.call("codebook_multiply", out, x, x.stride(0), *x.shape, width, *_with_nulls(layer))
    return out


def blocks_dequantize(out: Tensor, *layer: int | Tensor) -> Tensor:
    LIBRARY.call("blocks_dequantize", [out], *(*layer, None)[:5])
    return out


def blocks_multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    out = x.new_empty(len(x), width)
    LIBRARY.call("blocks_multiply", out, x, x.stride(0), *x.shape, width, *(*layer, None)[:5])
    return out


def _gptq_layer(layer: tuple[int | Tensor, ...]) -> tuple[int | Tensor | None, ...]:
    scales = layer[6]
    assert isinstance(scales, Tensor)
    return *_with_nulls(layer), *scales.shape


def _with_nulls(layer: tuple[int | Tensor, ...]) -> tuple[int | Tensor | None, ...]:
    """These layouts are described by eight values, of which the last may be absent."""
    return *layer, *[None] * (8 - len(layer))
