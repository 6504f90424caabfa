"""Grouped products, with the gather, LoRA's update, the gate and the weighted scatter inside. See ops/products.py.

The grids depend on shapes alone, so the host never waits for the routing. There are no atomics, so runs repeat exactly.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels import gpus
from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2
from trainboost_kit.kernels.ops import dot_precision
from trainboost_moe.kernels.gate import open_gate
from trainboost_moe.kernels.tiles import outer_tile, product_tile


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
    """`matrix` is one address, and only it moves: an address for each lane would take too many registers."""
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
    thin,
    wide,
    wide_column_stride,
    wide_rank_stride,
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
    # Programs that run together share rows and weights, in the L2 cache.
    tile, block = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    expert, first, end = _find_rows(offsets, experts, tile, EXPERTS, ROWS)
    if first == end:
        return
    row = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    lane = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    has_row, has_column, column = row < end, lane < width, lane
    if gated is not None and not INTERLEAVED:  # so that each gate lies beside its up
        column = lane // 2 + lane % 2 * (width // 2)

    total = tl.zeros((ROWS, WIDTH), tl.float32)
    if bias is not None:
        total += tl.load(bias + expert * width + column, has_column, other=0).to(tl.float32)
    if thin is not None:
        rows, matrix, columns = thin + row * RANK, wide + expert * width * RANK, column * wide_column_stride
        total = _accumulate(
            total, rows, has_row, matrix, columns, has_column, wide_rank_stride, RANK, 16, RANK % 16 == 0, PRECISION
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
        g, sigmoid, u = open_gate(gate.to(tl.float32), up.to(tl.float32), linear, cubic, limit, shift)
        tl.store(gated + row * (width // 2) + half, g * sigmoid * u, inside)


@jit("offsets")
def _outer_kernel(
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
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)  # the side that is never thin first: tensor cores want many rows
    for first in range(tl.load(offsets + expert), end, ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        source = tl.load(order + row, row < end, other=0).to(tl.int64) // TOP_K if FLOW == "gather" else row
        inside = (row[None, :] < end) & (column[:, None] < width)
        left = tl.load(x + source[None, :] * x_stride + column[:, None], inside, other=0)
        right = tl.load(other + row[:, None] * LINES + line, (row[:, None] < end) & (line < LINES), other=0)
        total = tl.dot(left, right, total, PRECISION)
    places = out + expert * expert_stride + line * line_stride + column[:, None] * column_stride
    tl.store(places, scale * total, (line < LINES) & (column[:, None] < width))


def product(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    flow: str,
    weight: Tensor,
    bias: Tensor | None = None,
    thin: Tensor | None = None,
    wide: Tensor | None = None,
    scales: Tensor | None = None,
    gate: Any = None,
) -> Any:
    rows, width = order.shape[0], weight.shape[1]
    out, gated = x.new_empty(rows, width), None if gate is None else x.new_empty(rows, width // 2)
    fill(x, order, offsets, top_k, flow, weight, bias, thin, wide, scales, out, gated, gate)
    if flow == "scatter":
        return out.view(-1, top_k, width).sum(1)
    return out if gated is None else (out, gated)


def fill(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    flow: str,
    weight: Tensor,
    bias: Tensor | None,
    thin: Tensor | None,
    wide: Tensor | None,
    scales: Tensor | None,
    out: Tensor,
    gated: Tensor | None = None,
    gate: Any = None,
) -> Tensor:
    (experts, width, depth), rows = weight.shape, order.shape[0]
    tile = product_tile(gpus.describe(x.device), x.itemsize, width, depth, gate is not None and gate.interleaved)
    # Every expert may end in a tile that is nearly empty.
    grid = cdiv(width, tile["WIDTH"]), min(rows, rows // tile["ROWS"] + experts)
    update = (thin, wide, *wide.stride()[1:]) if wide is not None else (None, None, 0, 0)
    _product_kernel[grid](
        *(out, gated, x, x.stride(0), order, offsets, weight, *weight.stride(), bias, *update, scales),
        *(experts, width, depth, 0 if thin is None else thin.shape[1], *(gate or (0.0, 0.0, 0.0, 0.0, False))),
        *(top_k if flow == "gather" else 1, flow, max(128, next_power_of_2(experts)), depth % tile["DEPTH"] == 0),
        **tile,
        PRECISION=dot_precision() if x.itemsize == 4 else "ieee",
    )
    return out


def outer(
    x: Tensor, order: Tensor, offsets: Tensor, top_k: int, flow: str, out: Tensor, other: Tensor, scale: float = 1.0
) -> Tensor:
    experts, height, width = out.shape
    tile = outer_tile(gpus.describe(x.device), x.itemsize, height, width)
    grid = cdiv(width, tile["WIDTH"]), cdiv(height, tile["HEIGHT"]), experts
    inputs = x, x.stride(0), other, order, offsets, float(scale), width, height, top_k if flow == "gather" else 1, flow
    _outer_kernel[grid](out, *out.stride(), *inputs, **tile, PRECISION=dot_precision() if x.itemsize == 4 else "ieee")
    return out
