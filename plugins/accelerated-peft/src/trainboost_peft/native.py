"""Launchers for the CPU kernels in csrc/. Each has the signature of its reference in ops/packed.py."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels import int16
from trainboost_kit.kernels.native import NativeLibrary

# Only GPTQ's scales may be float16.
LIBRARY = NativeLibrary("trainboost_peft", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16, torch.float16))

_GGML_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}


def dequantize(out: Tensor, weight: Any) -> Tensor:
    _call("dequantize", weight, out)
    return out


def multiply(x: Tensor, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), weight.out_features, dtype=dtype)
    _call("multiply", weight, out, x, bias if bias is None else bias.expand(out.shape))
    return out


def int16_product(out: Tensor, x: Tensor, weight: Any, addend: Tensor | None, transposes: bool) -> Tensor:
    _call("int16_product", weight, out, x, addend, transposes, int16.address())
    return out


def _call(function: str, weight: Any, *args: Any) -> None:
    scale_type = [_GGML_TYPES[weight.scales.dtype]] if weight.name == "gptq" else []
    LIBRARY.call(f"{weight.name}_{function}", *args, *weight, *scale_type)
