"""Decodes NF4 and FP4 weights. See ops/codebook.py for the layout."""

from typing import Any

import triton
import triton.language as tl

from trainboost_peft.kernels.decoder import TileDecoder


@triton.jit
def _decode(
    n,
    k,
    width,
    depth,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RAGGED: tl.constexpr,
    qweight,
    code,
    absmax,
    nested_code=None,
    nested_absmax=None,
    offset=None,
) -> tl.tensor:
    """A run lies within one block. If RAGGED, the weight ends inside its last run."""
    start, count = n.to(tl.int64) * depth + k, tl.cast(width, tl.int64) * depth
    block = start // BLOCK
    scale = tl.load(absmax + block, start < count, other=0)
    if nested_code is not None:
        step = tl.load(nested_code + scale.to(tl.int32))
        scale = step * tl.load(nested_absmax + block // NESTED, start < count, other=0) + tl.load(offset)
    byte = start // 32 * 16 + tl.arange(0, 16)[None, :]
    # One mask for a whole run, where it can be, lets the bytes load together.
    pairs = tl.load(qweight + byte, byte < (count + 1) // 2 if RAGGED else start < count, other=0).to(tl.int32)
    return tl.interleave(tl.load(code + (pairs >> 4)), tl.load(code + (pairs & 15))) * scale


def decoder(weight: Any) -> TileDecoder:
    settings = weight.block_size, weight.nested_size, weight.out_features * weight.in_features % 32 > 0
    return TileDecoder(_decode, settings, runs=256, width=128, warps=2)  # 128 bits a thread, even in 64-lane warps
