"""Decodes FP8 weights. See ops/fp8.py for the layout."""

from typing import Any

import triton
import triton.language as tl

from trainboost_peft.kernels.decoder import TileDecoder


@triton.jit
def _decode(n, k, width, depth, TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, qweight, scales) -> tl.tensor:
    """With integer arithmetic, since older GPUs have no FP8."""
    n = tl.minimum(n, width - 1)
    scale = tl.load(scales + n // TILE_HEIGHT * tl.cdiv(depth, TILE_WIDTH) + k // TILE_WIDTH)
    code = tl.load(qweight + n.to(tl.int64) * depth + k + tl.arange(0, 32)[None, :]).to(tl.int32)
    size = code & 127
    normal = tl.where(size == 127, 0x7FC00000, (size << 20) + (120 << 23)).to(tl.float32, bitcast=True)
    return scale * (tl.where(size < 8, size * (1 / 512), normal) * (1 - (code >> 7) * 2))


def decoder(weight: Any) -> TileDecoder:
    settings = weight.tile_height, weight.tile_width
    return TileDecoder(_decode, settings, runs=128, width=128, warps=2)  # 128 bits a thread
