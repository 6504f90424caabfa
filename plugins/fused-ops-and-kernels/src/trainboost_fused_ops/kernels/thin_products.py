"""LoRA's thin products. Memory bounds them, so each passes once over the wide tensor, masking as it goes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost.kit.ops import dot_precision

_ROWS_PER_PARTIAL_SUM = 512


@triton.jit
def _load_wide(
    wide: tl.tensor, stride: int, keep: tl.tensor, row: tl.tensor, column: tl.tensor, rows: int, width: int
) -> tl.tensor:
    inside = (row < rows) & (column < width)
    values = tl.load(wide + row * stride + column, inside, other=0)
    if keep is not None:
        values = tl.where(tl.load(keep + row * width + column, inside, other=0), values, 0)
    return values


@triton.jit
def _shrink_kernel(
    thin: tl.tensor,
    wide: tl.tensor,
    wide_stride: int,
    keep: tl.tensor,
    weight: tl.tensor,
    rank_stride: int,
    width_stride: int,
    rows: int,
    width: int,
    rank: int,
    scale: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.program_id(1) * RANK + tl.arange(0, RANK)[None, :]
    total = tl.zeros((ROWS, RANK), tl.float32)
    for start in range(0, width, WIDTH):
        column = start + tl.arange(0, WIDTH)
        values = _load_wide(wide, wide_stride, keep, row, column[None, :], rows, width)
        inside = (column[:, None] < width) & (lane < rank)
        weights = tl.load(weight + lane * rank_stride + column[:, None] * width_stride, inside, other=0)
        total = tl.dot(values.to(thin.dtype.element_ty), weights.to(thin.dtype.element_ty), total, PRECISION)
    tl.store(thin + row * rank + lane, total * scale, (row < rows) & (lane < rank))


@triton.jit
def _expand_kernel(
    out: tl.tensor,
    addend: tl.tensor,
    addend_stride: int,
    thin: tl.tensor,
    keep: tl.tensor,
    weight: tl.tensor,
    rank_stride: int,
    width_stride: int,
    rows: int,
    width: int,
    rank: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, rank, RANK):
        lane = start + tl.arange(0, RANK)
        values = tl.load(thin + row * rank + lane[None, :], (row < rows) & (lane[None, :] < rank), other=0)
        within = (lane[:, None] < rank) & (column < width)
        weights = tl.load(weight + lane[:, None] * rank_stride + column * width_stride, within, other=0)
        total = tl.dot(values, weights.to(values.dtype), total, PRECISION)
    inside = (row < rows) & (column < width)
    if keep is not None:
        total = tl.where(tl.load(keep + row * width + column, inside, other=0), total, 0)
    if addend is not None:
        total += tl.load(addend + row * addend_stride + column, inside, other=0).to(tl.float32)
    tl.store(out + row * width + column, total, inside)


@triton.jit
def _correlate_kernel(
    partial_sums: tl.tensor,
    wide: tl.tensor,
    wide_stride: int,
    keep: tl.tensor,
    thin: tl.tensor,
    rows: int,
    width: int,
    rank: int,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    span = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    lane = tl.program_id(2) * RANK + tl.arange(0, RANK)[None, :]
    total = tl.zeros((WIDTH, RANK), tl.float32)  # the wide side first: tensor cores want many rows
    for start in range(0, SPAN, ROWS):
        row = span * SPAN + start + tl.arange(0, ROWS)[:, None]
        narrow = tl.load(thin + row * rank + lane, (row < rows) & (lane < rank), other=0)
        values = _load_wide(wide, wide_stride, keep, row, column[None, :], rows, width)
        total = tl.dot(tl.trans(values.to(narrow.dtype)), narrow, total, PRECISION)
    inside = (column[:, None] < width) & (lane < rank)
    tl.store(partial_sums + (span * rank + lane) * width + column[:, None], total, inside)


def _options(rank: int) -> dict[str, int | str]:
    return {"RANK": _rank_block(rank), "PRECISION": dot_precision()}


def _rank_block(rank: int) -> int:
    return min(64, max(16, triton.next_power_of_2(rank)))


def shrink(wide: Tensor, keep: Tensor | None, weight: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    (rows, width), rank = wide.shape, len(weight)
    thin = wide.new_empty(rows, rank, dtype=dtype)
    # Short tiles, because the rows alone must supply enough programs.
    grid = triton.cdiv(rows, 32), triton.cdiv(rank, _rank_block(rank))
    inputs = wide, wide.stride(0), keep, weight, *weight.stride()
    _shrink_kernel[grid](
        thin, *inputs, rows, width, rank, scale, ROWS=32, WIDTH=256 // dtype.itemsize, **_options(rank)
    )
    return thin


def expand(out: Tensor, addend: Tensor | None, thin: Tensor, keep: Tensor | None, weight: Tensor) -> Tensor:
    (rows, width), rank = out.shape, len(weight)
    # Float32 products run outside the tensor cores, and need more registers.
    tile = {"ROWS": 64 if thin.dtype.itemsize == 2 else 16, "WIDTH": 128}
    grid = triton.cdiv(rows, tile["ROWS"]), triton.cdiv(width, tile["WIDTH"])
    inputs = addend, 0 if addend is None else addend.stride(0), thin, keep, weight, *weight.stride()
    _expand_kernel[grid](out, *inputs, rows, width, rank, **tile, num_stages=1, **_options(rank))
    return out


def correlate(wide: Tensor, keep: Tensor | None, thin: Tensor) -> Tensor:
    (rows, width), rank = wide.shape, thin.shape[1]
    grid = triton.cdiv(rows, _ROWS_PER_PARTIAL_SUM), triton.cdiv(width, 64), triton.cdiv(rank, _rank_block(rank))
    sums = wide.new_empty(grid[0], rank, width, dtype=torch.float32)  # no atomics, so that runs repeat exactly
    tile = {"SPAN": _ROWS_PER_PARTIAL_SUM, "ROWS": 128 // thin.dtype.itemsize, "WIDTH": 64}
    _correlate_kernel[grid](sums, wide, wide.stride(0), keep, thin, rows, width, rank, **tile, **_options(rank))
    return sums.sum(0)
