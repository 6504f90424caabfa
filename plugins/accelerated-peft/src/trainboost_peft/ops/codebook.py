"""bitsandbytes' 4-bit layout. NF4 and FP4 differ only in their 16 code values. With i counting weights row by row:

    weight[i] = code[qweight[i]] * scale[i // block_size]

Each byte of `qweight` holds two weights, the earlier in its high half. `absmax` is the scale itself, or under double
quantisation a byte:

    scale[b] = nested_code[absmax[b]] * nested_absmax[b // nested_size] + offset
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_peft.ops.packed import PackedWeight

BLOCK_SIZES = tuple(2**power for power in range(5, 13))


class _Fields(NamedTuple):
    out_features: int
    in_features: int
    qweight: Tensor
    code: Tensor
    absmax: Tensor
    nested_code: Tensor | None
    nested_absmax: Tensor | None
    offset: Tensor | None
    block_size: int
    nested_size: int


class CodebookWeight(_Fields, PackedWeight):
    name = "codebook"

    @property
    def has_multiply_kernel(self) -> bool:
        return self.in_features % self.block_size == 0

    def decode(self, out: Tensor) -> Tensor:
        count, scales = out.numel(), self.absmax
        if self.nested_code is not None and self.nested_absmax is not None and self.offset is not None:
            factors = self.nested_absmax.repeat_interleave(self.nested_size)[: len(scales)]
            scales = self.nested_code[scales.int()] * factors + self.offset
        pairs = self.qweight[: (count + 1) // 2]
        indices = torch.stack((pairs >> 4, pairs & 15), dim=1).flatten()[:count]
        scales = scales[: -(-count // self.block_size)].repeat_interleave(self.block_size)[:count]
        return out.copy_(self.code[indices.int()].mul_(scales).view(out.shape))
