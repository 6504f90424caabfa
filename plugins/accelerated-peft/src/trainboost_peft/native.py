"""Launchers for the CPU kernels in csrc/. Each has the signature of its reference in ops/packed.py."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary

# Only a decoded weight may be bfloat16.
LIBRARY = NativeLibrary("trainboost_peft", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))


def dequantize(out: Tensor, weight: Any) -> Tensor:
    LIBRARY.call(f"{weight.name}_dequantize", out, *weight)
    return out


def multiply(x: Tensor, weight: Any) -> Tensor:
    out = x.new_empty(len(x), weight.out_features)
    LIBRARY.call(f"{weight.name}_multiply", out, x, x.stride(0), len(x), *weight)
    return out
