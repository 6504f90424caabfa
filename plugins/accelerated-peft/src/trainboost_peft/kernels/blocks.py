"""ggml's blocks, decoded a run of 32 weights at a time. See ops/blocks.py for the layout and the kinds' numbers.

Blocks such as Q4_0's 18 bytes lie at any even address, so no load can be wide.
"""

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_peft.kernels.splitting import DEPTH, ROWS, WIDTH, split_product

_RUNS = 64  # for each program that dequantises


@triton.jit
def _byte(at) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@triton.jit
def _read(at, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(TYPE))).to(tl.float32)


@triton.jit
def _decode(qweight, runs, row, run, depth, KIND: tl.constexpr, WEIGHTS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """A run for each entry of the columns `row` and `run`, which must lie within the layer."""
    if runs is not None:
        run = tl.load(runs + run)
    block = qweight + (row.to(tl.int64) * (depth // WEIGHTS) + run // (WEIGHTS // 32)) * SIZE
    run, i = run % (WEIGHTS // 32), tl.arange(0, 32)[None, :]
    if KIND == 0:
        values = _read(block + 4 * i, tl.float32)
    elif KIND == 1:
        values = _read(block + 2 * i, tl.float16)
    elif KIND == 30:
        values = (tl.load((block + 2 * i).to(tl.pointer_type(tl.int16))).to(tl.int32) << 16).to(
            tl.float32, bitcast=True
        )
    elif KIND == 8:
        values = _read(block, tl.float16) * _read(block + 2 + i, tl.int8)
    elif KIND == 1000:  # by integers, since older GPUs have no FP8
        code = _byte(block + 4 + run * 32 + i)
        size = code & 127
        normal = tl.where(size == 127, 0x7FC00000, (size << 20) + (120 << 23)).to(tl.float32, bitcast=True)
        values = _read(block, tl.float32) * (tl.where(size < 8, size * (1 / 512), normal) * (1 - (code >> 7) * 2))
    elif KIND == 39:
        code, power = _byte(block + 1 + i % 16) >> i // 16 * 4 & 15, _byte(block)
        doubled = tl.where(code & 6 == 0, code & 1, (2 + (code & 1)) << (code >> 1 & 3) >> 1)
        scale = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
        values = scale * (doubled * (1 - (code >> 3) * 2))
    elif KIND == 14:
        low = _byte(block + run // 4 * 64 + run % 2 * 32 + i) >> run // 2 % 2 * 4 & 15
        high = _byte(block + 128 + run // 4 * 32 + i) >> run % 4 * 2 & 3
        scale = _read(block + 208, tl.float16) * _read(block + 192 + 2 * run + i // 16, tl.int8)
        values = scale * ((low | high << 4) - 32)
    elif WEIGHTS == 256:
        own = block + 4 + run % 4
        first, second, rest = _byte(own), _byte(own + 4), _byte(own + 8)
        scale = _read(block, tl.float16) * tl.where(run < 4, first & 63, rest & 15 | first >> 6 << 4)
        offset = _read(block + 2, tl.float16) * tl.where(run < 4, second & 63, rest >> 4 | second >> 6 << 4)
        level = _byte(block + SIZE - 128 + run // 2 * 32 + i) >> run % 2 * 4 & 15
        if KIND == 13:
            level |= (_byte(block + 16 + i) >> run & 1) << 4
        values = scale * level - offset
    else:
        level = _byte(block + SIZE - 16 + i % 16) >> i // 16 * 4 & 15
        if KIND >= 6:
            level |= (_byte(block + SIZE - 20 + i // 8) >> i % 8 & 1) << 4
        if KIND % 2:
            values = _read(block, tl.float16) * level + _read(block + 2, tl.float16)
        else:
            values = _read(block, tl.float16) * (level - (16 if KIND >= 6 else 8))
    return values


@jit("offsets", "width")
def _dequantize_kernel(
    out,
    offsets,
    qweight,
    runs,
    width,
    depth,
    out_stride,
    row_stride,
    qweight_stride,
    KIND: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    if offsets is not None:
        expert = tl.program_id(1).to(tl.int64)
        if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
            return
        out, qweight = out + expert * out_stride, qweight + expert * qweight_stride
    index = tl.program_id(0) * RUNS + tl.arange(0, RUNS)[:, None]
    row, run = index // (depth // 32), index % (depth // 32)
    tile = _decode(qweight, runs, tl.minimum(row, width - 1), run, depth, KIND, WEIGHTS, SIZE)
    tl.store(out + row.to(tl.int64) * row_stride + run * 32 + tl.arange(0, 32)[None, :], tile, row < width)


@jit("rows")
def _multiply_kernel(
    sums,
    x,
    stride,
    rows,
    span,
    qweight,
    runs,
    width,
    depth,
    KIND: tl.constexpr,
    WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    n, part = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None], tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    total = tl.zeros((WIDTH, ROWS), tl.float32)  # transposed, as the weight is
    for top in range(part * span, tl.minimum((part + 1) * span, depth), DEPTH):
        values = tl.load(x + row * stride + top + tl.arange(0, DEPTH)[:, None], row < rows, other=0)
        tile = _decode(
            qweight, runs, tl.minimum(n, width - 1), tl.cast(top // 32, tl.int32), depth, KIND, WEIGHTS, SIZE
        )
        total = tl.dot(tile.to(values.dtype), values, total, "ieee")
    tl.store(sums + (part * rows + row) * width + n, total, (row < rows) & (n < width))


def dequantize(out: Tensor, kind: int, weights: int, size: int, qweight: Tensor, runs: Tensor | None = None) -> Tensor:
    sizes = *out.shape, 0, out.stride(0), 0, kind, weights, size, _RUNS
    _dequantize_kernel[(cdiv(out.numel(), 32 * _RUNS),)](out, None, qweight, runs, *sizes)
    return out


def dequantize_stack(out: Tensor, offsets: Tensor, kind: int, weights: int, size: int, qweight: Tensor) -> Tensor:
    experts, width, depth = out.shape
    sizes = width, depth, *out.stride()[:2], qweight.stride(0), kind, weights, size, _RUNS
    _dequantize_kernel[cdiv(width * depth, 32 * _RUNS), experts](out, offsets, qweight, None, *sizes)
    return out


def multiply(
    x: Tensor, width: int, kind: int, weights: int, size: int, qweight: Tensor, runs: Tensor | None = None
) -> Tensor:
    grid, span, sums = split_product(x, width)
    layer = qweight, runs, width, x.shape[1], kind, weights, size
    _multiply_kernel[grid](sums, x, x.stride(0), len(x), span, *layer, ROWS, DEPTH, WIDTH)
    return sums.sum(0).to(x.dtype)
