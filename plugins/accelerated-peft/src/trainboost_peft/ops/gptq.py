"""GPTQ's layout. With k an input, n an output, and g the group of k:

    weight[n, k] = (qweight[k, n] - qzeros[g, n]) * scales[g, n]

`qweight` is packed along k and `qzeros` along n. g is `g_idx[k]`, or `k // group_size` if there is no `g_idx`.
Old formats store each zero point less one, which `field_shift` or `word_shift` adds back; see `zero_shifts`.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.tensors import widen
from trainboost_peft.ops.bit_fields import unpack
from trainboost_peft.ops.packed import PackedWeight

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


class _Fields(NamedTuple):
    out_features: int
    in_features: int
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    g_idx: Tensor | None
    bits: int
    group_size: int
    field_shift: int
    word_shift: int


class GptqWeight(_Fields, PackedWeight):
    name, is_input_major = "gptq", True

    def decode(self, out: Tensor) -> Tensor:
        (depth, width), bits = out.shape, self.bits
        groups = torch.arange(depth, device=out.device) // self.group_size if self.g_idx is None else self.g_idx[:depth]
        zeros = (unpack(self.qzeros.t() + self.word_shift, bits, width).t() + self.field_shift) % 2**bits
        return out.copy_(unpack(self.qweight, bits, depth).sub_(zeros[groups]) * widen(self.scales)[groups])
