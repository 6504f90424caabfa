"""The launcher of the CPU kernel in csrc/. It has the signature of its reference in ops/."""

from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_streaming", "cpu_kernels")


def upcast_product(out: Tensor, x: Tensor, bits: Tensor, is_bfloat16: bool, is_streaming: bool) -> Tensor:
    options = is_bfloat16, is_streaming
    LIBRARY.call("upcast_product", out, out.stride(0), x, x.stride(0), len(x), bits, *bits.shape, *options)
    return out
