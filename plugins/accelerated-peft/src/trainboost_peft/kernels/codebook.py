"""NF4 and FP4 weights, decoded a tile at a time. See ops/codebook.py for the layout."""

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_peft.kernels.splitting import DEPTH, ROWS, WIDTH, split_product

_TILE = {"RUNS": 256, "RUN": 32, "num_warps": 4}  # for dequantising: 128 bits a thread, even in 64-lane warps


@triton.jit
def _decode(
    qweight,
    code,
    absmax,
    nested_code,
    nested_absmax,
    offset,
    start,
    count,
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
def _write(
    out,
    qweight,
    code,
    absmax,
    nested_code,
    nested_absmax,
    offset,
    count,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RAGGED: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    start = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]) * RUN
    tile = _decode(qweight, code, absmax, nested_code, nested_absmax, offset, start, count, BLOCK, NESTED, RUN, RAGGED)
    index = start + tl.arange(0, RUN)[None, :]
    tl.store(out + index, tile, index < count)


@jit()
def _dequantize_kernel(
    out,
    qweight,
    code,
    absmax,
    nested_code,
    nested_absmax,
    offset,
    count,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RAGGED: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    _write(out, qweight, code, absmax, nested_code, nested_absmax, offset, count, BLOCK, NESTED, RAGGED, RUNS, RUN)


@jit("offsets", "nested_absmax", "offset")  # a group may start at any expert
def _stack_kernel(
    out,
    offsets,
    qweight,
    code,
    absmax,
    nested_code,
    nested_absmax,
    offset,
    out_stride,
    qweight_stride,
    absmax_stride,
    nested_stride,
    count,
    BLOCK: tl.constexpr,
    NESTED: tl.constexpr,
    RAGGED: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        return
    out, qweight = out + expert * out_stride, qweight + expert * qweight_stride
    code, absmax = code + expert * 16, absmax + expert * absmax_stride
    if nested_code is not None:
        nested_code, nested_absmax = nested_code + expert * 256, nested_absmax + expert * nested_stride
        offset += expert
    _write(out, qweight, code, absmax, nested_code, nested_absmax, offset, count, BLOCK, NESTED, RAGGED, RUNS, RUN)


@jit("rows")
def _multiply_kernel(
    sums,
    x,
    stride,
    rows,
    span,
    qweight,
    code,
    absmax,
    nested_code,
    nested_absmax,
    offset,
    count,
    depth,
    width,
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
    count = out.numel()
    grid = (cdiv(count, _TILE["RUNS"] * _TILE["RUN"]),)
    _dequantize_kernel[grid](out, *_six(tensors), count, block_size, nested_size, count % _TILE["RUN"] > 0, **_TILE)
    return out


def dequantize_stack(out: Tensor, offsets: Tensor, block_size: int, nested_size: int, *tensors: Tensor) -> Tensor:
    experts, count = out.shape[0], out.shape[1] * out.shape[2]
    grid = cdiv(count, _TILE["RUNS"] * _TILE["RUN"]), experts
    strides = out.stride(0), tensors[0].stride(0), tensors[2].stride(0), tensors[4].stride(0) if nested_size else 0
    sizes = count, block_size, nested_size, count % _TILE["RUN"] > 0
    _stack_kernel[grid](out, offsets, *_six(tensors), *strides, *sizes, **_TILE)
    return out


def multiply(x: Tensor, width: int, block_size: int, nested_size: int, *tensors: Tensor) -> Tensor:
    (grid, span, sums), (rows, depth) = split_product(x, width, 2 * WIDTH), x.shape
    layer = *_six(tensors), depth * width, depth, width, block_size, nested_size
    _multiply_kernel[grid](
        sums, x, x.stride(0), rows, span, *layer, ROWS, DEPTH, 2 * WIDTH, num_warps=2
    )  # 128 bits a lane
    return sums.sum(0).to(x.dtype)


def _six(tensors: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    return *tensors, *[None] * (6 - len(tensors))
