"""GPTQ weights, decoded a tile at a time. See ops/gptq.py for the layout."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_peft.kernels.splitting import DEPTH, ROWS, WIDTH, split_product

_TILE = {"DEPTH": 32, "WIDTH": 128, "num_warps": 4}  # for dequantising


@triton.jit
def _fields(words, stride, index, inside, ADD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Field number `index` of a stream whose words lie `stride` apart, with other fields' bits left above it."""
    shift = (index * BITS % 32).to(tl.uint32)
    word = words + (index * BITS // 32).to(tl.int64) * stride
    fields = (tl.load(word, inside, other=0) + ADD).to(tl.uint32, bitcast=True) >> shift
    if 32 % BITS != 0:
        rest = tl.load(word + stride, inside & (shift + BITS > 32), other=0)
        fields |= rest.to(tl.uint32, bitcast=True) << ((32 - shift) % 32)
    return fields.to(tl.int32, bitcast=True)


@triton.jit
def _decode(
    qweight,
    qzeros,
    scales,
    g_idx,
    top,
    n,
    depth,
    width,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELD_SHIFT: tl.constexpr,
    WORD_SHIFT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weights from DEPTH inputs, the first being `top`, to the outputs `n`. They are zero outside the layer."""
    k = top + tl.arange(0, DEPTH)[:, None]
    inside = (k < depth) & (n < width)
    if g_idx is not None:
        group, known = tl.load(g_idx + k, k < depth, other=0), inside
    elif GROUP % DEPTH == 0:  # one row of scales serves the whole tile
        group, known = top // GROUP, n < width
    else:
        group, known = k // GROUP, inside
    scale = tl.load(scales + tl.cast(group, tl.int64) * width + n, known, other=0).to(tl.float32)
    zero = _fields(qzeros + group * ((width * BITS + 31) // 32), 1, n, known, WORD_SHIFT, BITS) + FIELD_SHIFT
    level = _fields(qweight + n, width, k, inside, 0, BITS)
    mask: tl.constexpr = (1 << BITS) - 1
    return tl.where(inside, ((level & mask) - (zero & mask)).to(tl.float32) * scale, 0)


@jit("depth")  # so that the first-use check of a few rows runs the same binary
def _dequantize_kernel(
    out,
    qweight,
    qzeros,
    scales,
    g_idx,
    depth,
    width,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELD_SHIFT: tl.constexpr,
    WORD_SHIFT: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    top = tl.program_id(1) * DEPTH
    k, n = top + tl.arange(0, DEPTH)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = _decode(qweight, qzeros, scales, g_idx, top, n, depth, width, BITS, GROUP, FIELD_SHIFT, WORD_SHIFT, DEPTH)
    tl.store(out + k.to(tl.int64) * width + n, tile, (k < depth) & (n < width))


@jit("offsets", "depth")
def _stack_kernel(
    out,
    offsets,
    qweight,
    qzeros,
    scales,
    g_idx,
    depth,
    width,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELD_SHIFT: tl.constexpr,
    WORD_SHIFT: tl.constexpr,
    out_stride,
    row_stride,
    column_stride,
    qweight_stride,
    qzeros_stride,
    scales_stride,
    g_idx_stride,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    expert, top = tl.program_id(2).to(tl.int64), tl.program_id(1) * DEPTH
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        return
    qweight, qzeros = qweight + expert * qweight_stride, qzeros + expert * qzeros_stride
    scales += expert * scales_stride
    if g_idx is not None:
        g_idx += expert * g_idx_stride
    k, n = top + tl.arange(0, DEPTH)[:, None], tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = _decode(qweight, qzeros, scales, g_idx, top, n, depth, width, BITS, GROUP, FIELD_SHIFT, WORD_SHIFT, DEPTH)
    places = out + expert * out_stride + k.to(tl.int64) * row_stride + n * column_stride
    tl.store(places, tile, (k < depth) & (n < width))


@jit("rows")
def _multiply_kernel(
    sums,
    x,
    stride,
    rows,
    span,
    qweight,
    qzeros,
    scales,
    g_idx,
    depth,
    width,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    FIELD_SHIFT: tl.constexpr,
    WORD_SHIFT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    n, part = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :], tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for top in range(part * span, tl.minimum((part + 1) * span, depth), DEPTH):
        k = top + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + row * stride + k, (row < rows) & (k < depth), other=0)
        tile = _decode(
            qweight, qzeros, scales, g_idx, top, n, depth, width, BITS, GROUP, FIELD_SHIFT, WORD_SHIFT, DEPTH
        )
        total = tl.dot(values, tile.to(values.dtype), total, "ieee")
    tl.store(sums + (part * rows + row) * width + n, total, (row < rows) & (n < width))


def dequantize(out: Tensor, *layer: Any) -> Tensor:
    depth, width = out.shape
    grid = cdiv(width, _TILE["WIDTH"]), cdiv(depth, _TILE["DEPTH"])
    _dequantize_kernel[grid](out, *_arguments(depth, width, *layer), **_TILE)
    return out


def dequantize_stack(out: Tensor, offsets: Tensor, *layer: Any) -> Tensor:
    experts, depth, width = out.shape
    grid = cdiv(width, _TILE["WIDTH"]), cdiv(depth, _TILE["DEPTH"]), experts
    strides = [*(tensor.stride(0) for tensor in layer[4:]), 0][:4]
    _stack_kernel[grid](out, offsets, *_arguments(depth, width, *layer), *out.stride(), *strides, **_TILE)
    return out


def multiply(x: Tensor, width: int, *layer: Any) -> Tensor:
    grid, span, sums = split_product(x, width)
    inputs = x, x.stride(0), len(x), span, *_arguments(x.shape[1], width, *layer)
    warps = 8 if 32 % layer[0] else 4  # fields that span two words would otherwise spill registers
    _multiply_kernel[grid](sums, *inputs, ROWS, DEPTH, WIDTH, num_warps=warps)
    return sums.sum(0).to(x.dtype)


def _arguments(depth: int, width: int, *layer: Any) -> tuple[Any, ...]:
    settings, (qweight, qzeros, scales, *g_idx) = layer[:4], layer[4:]
    return qweight, qzeros, scales, g_idx[0] if g_idx else None, depth, width, *settings
