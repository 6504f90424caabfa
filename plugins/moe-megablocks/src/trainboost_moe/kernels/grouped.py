"""Grouped products, with the gather, LoRA's update, the gate and the weighted scatter inside. See ops/products.py.

The grids depend on shapes alone, so the host never waits for the routing. There are no atomics, so runs repeat exactly.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2
from trainboost_kit.kernels.tensors import dot_precision
from trainboost_moe.kernels.gate import gate_terms
from trainboost_moe.kernels.tiles import product_tile, weight_grad_tile
from trainboost_moe.operands import Epilogue, Groups


@triton.jit
def _find_rows(
    offsets, experts, tile, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows are cut into tiles. Gives this tile's expert, first row, and the end of that expert's rows."""
    each = tl.arange(0, EXPERTS)
    starts, ends = (
        tl.load(offsets + each, each < experts, other=0),
        tl.load(offsets + each + 1, each < experts, other=0),
    )
    counts = tl.cdiv(ends - starts, ROWS)
    index = tile - (tl.cumsum(counts, 0) - counts)
    is_mine = (index >= 0) & (index < counts)
    first, end = tl.sum(tl.where(is_mine, starts + index * ROWS, 0)), tl.sum(tl.where(is_mine, ends, 0))
    return tl.sum(tl.where(is_mine, each, 0)).to(tl.int64), first, end


@triton.jit
def _accumulate(
    total,
    rows,
    has_row,
    matrix,
    columns,
    has_column,
    stride,
    depth,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Adds `rows @ matrix`. Only the scalar address `matrix` advances: one for each lane would spill registers."""
    k = tl.arange(0, DEPTH)
    places = columns + k[:, None] * stride
    for start in range(0, depth, DEPTH):
        left = tl.load(rows + start + k[None, :], has_row if WHOLE else has_row & (k[None, :] < depth - start), other=0)
        inside = has_column if WHOLE else has_column & (k[:, None] < depth - start)
        total = tl.dot(left, tl.load(matrix + start * stride + places, inside, other=0), total, PRECISION)
    return total


@jit("offsets", "experts")
def _product_kernel(
    out,
    gated,
    x,
    x_stride,
    order,
    offsets,
    weight,
    expert_stride,
    column_stride,
    depth_stride,
    bias,
    low_rank,
    factor,
    factor_column_stride,
    factor_rank_stride,
    scales,
    experts,
    width,
    depth,
    RANK: tl.constexpr,
    linear,
    cubic,
    limit,
    shift,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    FLOW: tl.constexpr,
    EXPERTS: tl.constexpr,
    WHOLE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # The grid has one axis, because CUDA's others end at 65,535. Neighbours share rows and weights in the L2 cache.
    program, blocks = tl.program_id(0), tl.cdiv(width, WIDTH)
    tile, block = tl.swizzle2d(program // blocks, program % blocks, tl.num_programs(0) // blocks, blocks, 8)
    expert, first, end = _find_rows(offsets, experts, tile, EXPERTS, ROWS)
    if first == end:
        return
    row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    lane = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    has_row, has_column, column = row < end, lane < width, lane
    if gated is not None and not INTERLEAVED:  # interleave the columns, so that `tl.split` can part gate from up
        column = lane // 2 + lane % 2 * (width // 2)

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    if bias is not None:
        total += tl.load(bias + expert * width + column, has_column, other=0).to(tl.float32)
    if low_rank is not None:
        rows, matrix, columns = low_rank + row * RANK, factor + expert * width * RANK, column * factor_column_stride
        total = _accumulate(
            total, rows, has_row, matrix, columns, has_column, factor_rank_stride, RANK, 16, RANK % 16 == 0, PRECISION
        )
    rows = x + ((tl.load(order + row, has_row, other=0) // TOP_K).to(tl.int64) if FLOW == "gather" else row) * x_stride
    matrix, columns = weight + expert * expert_stride, column * column_stride
    total = _accumulate(total, rows, has_row, matrix, columns, has_column, depth_stride, depth, DEPTH, WHOLE, PRECISION)
    if scales is not None:
        total *= tl.load(scales + row, has_row, other=0)

    place = tl.load(order + row, has_row, other=0).to(tl.int64) if FLOW == "scatter" else row
    result, start = total.to(out.dtype.element_ty), out + place * width
    if gated is None or INTERLEAVED:
        tl.store(start + lane, result, has_row & has_column)
    if gated is not None:
        half = block * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        inside = has_row & (half < width // 2)
        gate, up = tl.split(result.reshape(ROWS, WIDTH // 2, 2))
        if not INTERLEAVED:
            tl.store(start + half, gate, inside)
            tl.store(start + width // 2 + half, up, inside)
        g, sigmoid, u = gate_terms(gate.to(tl.float32), up.to(tl.float32), linear, cubic, limit, shift)
        tl.store(gated + row * (width // 2) + half, g * sigmoid * u, inside)


@jit("offsets")
def _weight_grad_kernel(
    out,
    expert_stride,
    line_stride,
    column_stride,
    x,
    x_stride,
    other,
    order,
    offsets,
    scale,
    width,
    LINES: tl.constexpr,
    TOP_K: tl.constexpr,
    FLOW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    line, expert = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[None, :], tl.program_id(2).to(tl.int64)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)  # transposed: HEIGHT may be a rank, and tensor cores want many rows
    for first in range(tl.load(offsets + expert), end, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        source = tl.load(order + row, row < end, other=0).to(tl.int64) // TOP_K if FLOW == "gather" else row
        inside = (row[None, :] < end) & (column[:, None] < width)
        left = tl.load(x + source[None, :] * x_stride + column[:, None], inside, other=0)
        right = tl.load(other + row[:, None] * LINES + line, (row[:, None] < end) & (line < LINES), other=0)
        total = tl.dot(left, right, total, PRECISION)
    places = out + expert * expert_stride + line * line_stride + column[:, None] * column_stride
    tl.store(places, scale * total, (line < LINES) & (column[:, None] < width))


def product(x: Tensor, groups: Groups, weight: Tensor, epilogue: Epilogue) -> Any:
    rows, width = groups.order.shape[0], weight.shape[1]
    out, gated = x.new_empty(rows, width), None if epilogue.gate is None else x.new_empty(rows, width // 2)
    product_into(x, groups, weight, epilogue, out, gated)
    if groups.flow == "scatter":
        return out.view(-1, groups.top_k, width).sum(1)
    return out if gated is None else (out, gated)


def product_into(
    x: Tensor, groups: Groups, weight: Tensor, epilogue: Epilogue, out: Tensor, gated: Tensor | None = None
) -> Tensor:
    (order, offsets, top_k, flow), (bias, low_rank, factor, scales, gate) = groups, epilogue
    (experts, width, depth), rows = weight.shape, order.shape[0]
    tile = product_tile(describe(x.device), x.itemsize, width, depth, gate is not None and gate.interleaved)
    row_tiles = min(rows, rows // tile["ROWS"] + experts)  # every expert may end in a tile that is nearly empty
    update = (low_rank, factor, *factor.stride()[1:]) if factor is not None else (None, None, 0, 0)
    _product_kernel[(row_tiles * cdiv(width, tile["WIDTH"]),)](
        *(out, gated, x, x.stride(0), order, offsets, weight, *weight.stride(), bias, *update, scales),
        *(experts, width, depth, 0 if low_rank is None else low_rank.shape[1], *(gate or (0.0, 0.0, 0.0, 0.0, False))),
        *(top_k if flow == "gather" else 1, flow, max(128, next_power_of_2(experts)), depth % tile["DEPTH"] == 0),
        **tile,
        PRECISION=dot_precision() if x.itemsize == 4 else "ieee",
    )
    return out


def weight_grad(x: Tensor, groups: Groups, out: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
    (order, offsets, top_k, flow), (experts, height, width) = groups, out.shape
    tile = weight_grad_tile(describe(x.device), x.itemsize, height, width)
    grid = cdiv(width, tile["WIDTH"]), cdiv(height, tile["HEIGHT"]), experts
    inputs = x, x.stride(0), other, order, offsets, float(scale), width, height, top_k if flow == "gather" else 1, flow
    precision = dot_precision() if x.itemsize == 4 else "ieee"
    _weight_grad_kernel[grid](out, *out.stride(), *inputs, **tile, PRECISION=precision)
    return out
