"""GPTQ's layout. With k an input, n an output, and g the group of k:

    weight[n, k] = (qweight[k, n] - qzeros[g, n]) * scales[g, n]

`qweight` is packed along k and `qzeros` along n. g is `g_idx[k]`, or `k // group_size` if there is no `g_idx`.
Old formats store each zero point less one, which `field_shift` or `word_shift` adds back; see `zero_shifts`.
"""

from typing import Literal

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul, widen
from trainboost_peft import native
from trainboost_peft.ops.bit_fields import unpack

WIDTHS = (2, 3, 4, 8)

ZeroStyle = Literal["exact", "less_one", "less_one_with_borrow"]


def zero_shifts(style: ZeroStyle, bits: int) -> tuple[int, int]:
    """What to add to each field, and to each word, of `qzeros`. The styles differ in how they store a zero point of 0.

    "less_one" wraps it round to the largest field. gptqmodel subtracts from whole words instead, so that it also
    borrows from its neighbour, except at 3 bits.
    """
    if style == "less_one_with_borrow" and 32 % bits == 0:
        return 0, sum(1 << start for start in range(0, 32, bits))
    return int(style != "exact"), 0


def _dequantize(
    out: Tensor,
    bits: int,
    group_size: int,
    field_shift: int,
    word_shift: int,
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Tensor:
    depth, width = out.shape
    groups = torch.arange(depth, device=out.device) // group_size if g_idx is None else g_idx[:depth]
    zeros = (unpack(qzeros.t() + word_shift, bits, width).t() + field_shift) % 2**bits
    return out.copy_(unpack(qweight, bits, depth).sub_(zeros[groups]) * widen(scales)[groups])


def _multiply(x: Tensor, width: int, *layer: int | Tensor) -> Tensor:
    return matmul(x, DEQUANTIZE.reference(x.new_empty(x.shape[1], width), *layer))


# Fills `out [inputs, outputs]` with the first rows of the transposed weight.
DEQUANTIZE: Kernel[..., Tensor] = Kernel(
    _dequantize,
    rows={0: 0},
    triton="trainboost_peft.kernels.gptq:dequantize",
    native=(native.LIBRARY, native.gptq_dequantize),
)
# x weight^T for a few rows. The fast twins never write the dense weight out.
MULTIPLY: Kernel[..., Tensor] = Kernel(
    _multiply,
    rows={0: 0},
    triton="trainboost_peft.kernels.gptq:multiply",
    native=(native.LIBRARY, native.gptq_multiply),
    multiplies=True,
)
