"""Decodes GPTQ weights. See ops/gptq.py for the layout."""

from typing import Any

import triton
import triton.language as tl

from trainboost_peft.kernels.decoder import TileDecoder


@triton.jit
def _fields(words, stride, index, inside, ADD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Field number `index` of words that lie `stride` apart. The caller masks off the bits above it."""
    shift = (index * BITS % 32).to(tl.uint32)
    word = words + (index * BITS // 32).to(tl.int64) * stride
    fields = (tl.load(word, inside, other=0) + ADD).to(tl.uint32, bitcast=True) >> shift
    if 32 % BITS != 0:
        rest = tl.load(word + stride, inside & (shift + BITS > 32), other=0)
        fields |= rest.to(tl.uint32, bitcast=True) << ((32 - shift) % 32)
    return fields.to(tl.int32, bitcast=True)


@triton.jit
def _decode(
    n,
    top,
    width,
    depth,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELD_SHIFT: tl.constexpr,
    WORD_SHIFT: tl.constexpr,
    qweight,
    qzeros,
    scales,
    g_idx=None,
) -> tl.tensor:
    """`top`, the first input, is a scalar. The weights are zero outside the layer."""
    k = top + tl.arange(0, 32)[None, :]
    inside = (k < depth) & (n < width)
    if g_idx is not None:
        group, known = tl.load(g_idx + k, k < depth, other=0), inside
    elif GROUP % 32 == 0:  # one row of scales serves the whole tile
        group, known = top // GROUP, n < width
    else:
        group, known = k // GROUP, inside
    scale = tl.load(scales + tl.cast(group, tl.int64) * width + n, known, other=0).to(tl.float32)
    zero = _fields(qzeros + group * ((width * BITS + 31) // 32), 1, n, known, WORD_SHIFT, BITS) + FIELD_SHIFT
    level = _fields(qweight + n, width, k, inside, 0, BITS)
    mask: tl.constexpr = (1 << BITS) - 1
    return tl.where(inside, ((level & mask) - (zero & mask)).to(tl.float32) * scale, 0)


def decoder(weight: Any) -> TileDecoder:
    settings = weight.bits, weight.group_size, weight.field_shift, weight.word_shift
    # With fewer warps, fields that span two words would spill registers.
    return TileDecoder(_decode, settings, runs=128, warps=8 if 32 % weight.bits else 4)
