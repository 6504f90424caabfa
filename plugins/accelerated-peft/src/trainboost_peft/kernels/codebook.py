"""NF4 and FP4 weights, decoded a tile at a time. See ops/codebook.py for the layout."""

import triton
import triton.language as tl
from torch import Tensor

from trainboost_peft.kernels.splitting import DEPTH, ROWS, WIDTH, split_product

_RUNS = 256  # of DEPTH weights, for each program that dequantises: 128 bits a thread, even in 64-lane warps


@triton.jit
def _decode(
    qweight: tl.tensor,
    code: tl.tensor,
    absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_absmax: tl.tensor,
    offset: tl.tensor,
    start: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """RUN weights from each index in the column `start`. A run lies within one block, and is zero past `count`."""
    block = start // BLOCK
    scale = tl.load(absmax + block, start < count, other=0)
    if nested_code is not None:
        step = tl.load(nested_code + scale.to(tl.int32))
        scale = step * tl.load(nested_absmax + block // NESTED, start < count, other=0) + tl.load(offset)
        scale = tl.where(start < count, scale, 0)
    byte = start // RUN * (RUN // 2) + tl.arange(0, RUN // 2)[None, :]
    # One mask for a whole run, where it can be, lets the bytes load together.
    pairs = tl.load(qweight + byte, byte < (count + 1) // 2 if RAGGED else start < count, other=0).to(tl.int32)
    return tl.interleave(tl.load(code + (pairs >> 4)), tl.load(code + (pairs & 15))) * scale


@triton.jit
def _dequantize_kernel(
    out: tl.tensor,
    qweight: tl.tensor,
    code: tl.tensor,
    absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_absmax: tl.tensor,
    offset: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    start = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    tile = _decode(qweight, code, absmax, nested_code, nested_absmax, offset, start, count, BLOCK, NESTED, RUN, RAGGED)
    index = start + tl.arange(0, RUN)[None, :]
    tl.store(out + index, tile, index < count)


@triton.jit
def _multiply_kernel(
    sums: tl.tensor,
    x: tl.tensor,
    stride: int,
    rows: int,
    span: int,
    qweight: tl.tensor,
    code: tl.tensor,
    absmax: tl.tensor,
    nested_code: tl.tensor,
    nested_absmax: tl.tensor,
    offset: tl.tensor,
    count: int,
    depth: int,
    width: int,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    n, part = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[:, None], tl.program_id(1)
    row = tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    total = tl.zeros((WIDTH, ROWS), tl.float32)  # transposed, as the weight is
    for top in range(part * span, tl.minimum((part + 1) * span, depth), DEPTH):
        values = tl.load(x + row * stride + top + tl.arange(0, DEPTH)[:, None], row < rows, other=0)
        start = n * depth + top
        tile = _decode(
            qweight, code, absmax, nested_code, nested_absmax, offset, start, count, BLOCK, NESTED, DEPTH, False
        )
        total = tl.dot(tile.to(values.dtype), values, total, "ieee")
    tl.store(sums + (part * rows + row) * width + n, total, (row < rows) & (n < width))


def dequantize(out: Tensor, block_size: int, nested_size: int, *tensors: Tensor) -> Tensor:
    grid = (triton.cdiv(out.numel(), _RUNS * DEPTH),)
    _dequantize_kernel[grid](
        out, *_six(tensors), out.numel(), block_size, nested_size, _RUNS, DEPTH, out.numel() % DEPTH > 0
    )
    return out


def multiply(x: Tensor, width: int, block_size: int, nested_size: int, *tensors: Tensor) -> Tensor:
    (grid, span, sums), (rows, depth) = split_product(x, width), x.shape
    layer = *_six(tensors), depth * width, depth, width, block_size, nested_size
    _multiply_kernel[grid](sums, x, x.stride(0), rows, span, *layer, ROWS, DEPTH, WIDTH)
    return sums.sum(0).to(x.dtype)


def _six(tensors: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return *tensors, *[None] * (6 - len(tensors))
