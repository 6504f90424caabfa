"""FP8 weights with a scale for each tile, which may be a whole row or the whole layer:

    weight[n, k] = e4m3(qweight[n, k]) * scales[n // tile_height, k // tile_width]

`qweight` holds bytes, since older GPUs have no FP8. The inputs and `tile_width` are multiples of 32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_peft.ops.packed import PackedWeight


class _Fields(NamedTuple):
    out_features: int
    in_features: int
    qweight: Tensor
    scales: Tensor
    tile_height: int
    tile_width: int


class Fp8Weight(_Fields, PackedWeight):
    name = "fp8"

    def decode(self, out: Tensor) -> Tensor:
        n, k = (torch.arange(size, device=out.device) for size in out.shape)
        scales = self.scales[n // self.tile_height][:, k // self.tile_width]
        return out.copy_(scales.mul_(self.qweight[: len(out)].view(torch.float8_e4m3fn).float()))
