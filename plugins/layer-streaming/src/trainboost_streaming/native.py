"""The launcher of the CPU kernel in csrc/. It has the signature of its reference in ops/."""

import torch
from torch import Tensor

from trainboost.kit.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_streaming", "cpu_kernels")


def narrow_product(out: Tensor, x: Tensor, bits: Tensor, dtype: torch.dtype, is_streaming: bool) -> Tensor:
    options = dtype == torch.bfloat16, is_streaming
    LIBRARY.call("narrow_product", out, out.stride(0), x, x.stride(0), len(x), bits, *bits.shape, *options)
    return out
