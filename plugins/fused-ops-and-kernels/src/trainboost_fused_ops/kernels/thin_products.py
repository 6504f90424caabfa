"""LoRA's thin products. Memory bounds them, so each passes once over its wide tensors, masking as it goes.

One launch serves several adapters: their tensors arrive as tuples, and each program works on one of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_kit.kernels.ops import dot_precision

# By the bytes of a multiplied number. Float32 products run outside the tensor cores, and need more registers.
_SHRINK_TILES = {2: {"ROWS": 32, "WIDTH": 128, "num_stages": 4}, 4: {"ROWS": 32, "WIDTH": 64}}
_EXPAND_TILES = {2: {"ROWS": 64, "WIDTH": 128, "num_stages": 1}, 4: {"ROWS": 16, "WIDTH": 64, "num_stages": 1}}
_EXPAND_SUM_TILES = {**_EXPAND_TILES, 2: {"ROWS": 16, "WIDTH": 256, "num_stages": 1}}
_CORRELATE_TILES = {2: {"ROWS": 128, "WIDTH": 64, "num_stages": 3}, 4: {"ROWS": 32, "WIDTH": 128, "num_warps": 8}}
_ROWS_PER_PARTIAL_SUM = 8192


@triton.jit
def _load_wide(
    wide: tl.tensor, keep: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    inside = (row < rows) & (column < width)
    values = tl.load(wide + row * width + column, inside, other=0)
    if keep is not None:
        values = tl.where(tl.load(keep + row * width + column, inside, other=0), values, 0)
    return values


@triton.jit
def _factor_offsets(
    lane: tl.tensor, column: tl.tensor, width: tl.tensor, RANK: tl.constexpr, IS_B: tl.constexpr
) -> tl.tensor:
    """A is `[rank, width]`, and B is `[width, rank]`."""
    return column * RANK + lane if IS_B else lane * width + column


@triton.jit
def update_tile(
    thin: tl.tensor,
    keep: tl.tensor,
    factor: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_B: tl.constexpr,
) -> tl.tensor:
    """One tile of `keep (thin factor)`, in float32. `row` is a column of indices, and `column` a row of them."""
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for start in range(0, RANK, LANES):
        lane = start + tl.arange(0, LANES)
        values = tl.load(thin + row * RANK + lane[None, :], (row < rows) & (lane[None, :] < RANK), other=0)
        places = factor + _factor_offsets(lane[:, None], column, width, RANK, IS_B)
        weights = tl.load(places, (lane[:, None] < RANK) & (column < width), other=0)
        total = tl.dot(values, weights.to(values.dtype), total, PRECISION)
    if keep is not None:
        total = tl.where(tl.load(keep + row * width + column, (row < rows) & (column < width), other=0), total, 0)
    return total


@jit("rows")
def _shrink_kernel(
    thins: tl.tuple,
    wides: tl.tuple,
    keeps: tl.tuple,
    factors: tl.tuple,
    scales: tl.tuple,
    widths: tl.tuple,
    rows: tl.tensor,
    IS_B: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # Neighbouring programs take the same rows, so a shared input comes from memory once.
    tile, adapter = tl.program_id(0) // len(thins), tl.program_id(0) % len(thins)
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    dtype: tl.constexpr = thins[0].dtype.element_ty
    for i in tl.static_range(len(thins)):
        if adapter == i:
            total = tl.zeros((ROWS, LANES), tl.float32)
            for start in range(0, widths[i], WIDTH):
                column = start + tl.arange(0, WIDTH)
                values = _load_wide(wides[i], keeps[i], row, column[None, :], rows, widths[i])
                places = factors[i] + _factor_offsets(lane, column[:, None], widths[i], RANK, IS_B)
                weights = tl.load(places, (column[:, None] < widths[i]) & (lane < RANK), other=0)
                total = tl.dot(values.to(dtype), weights.to(dtype), total, PRECISION)
            tl.store(thins[i] + row * RANK + lane, total * scales[i], (row < rows) & (lane < RANK))


@jit("rows")
def _expand_kernel(
    outs: tl.tuple,
    addends: tl.tuple,
    thins: tl.tuple,
    factors: tl.tuple,
    widths: tl.tuple,
    rows: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    for i in tl.static_range(len(outs)):
        if (tl.program_id(2) == i) & (tl.program_id(1) * WIDTH < widths[i]):
            addend = _load_wide(addends[i], None, row, column, rows, widths[i])
            total = update_tile(thins[i], None, factors[i], row, column, rows, widths[i], RANK, LANES, PRECISION, True)
            inside = (row < rows) & (column < widths[i])
            tl.store(outs[i] + row * widths[i] + column, total + addend.to(tl.float32), inside)


@jit("rows")
def _expand_sum_kernel(
    out: tl.tensor,
    addend: tl.tensor,
    thins: tl.tuple,
    keeps: tl.tuple,
    factors: tl.tuple,
    width: tl.tensor,
    rows: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    if addend is not None:
        total = _load_wide(addend, None, row, column, rows, width).to(tl.float32)
    for i in tl.static_range(len(thins)):
        total += update_tile(thins[i], keeps[i], factors[i], row, column, rows, width, RANK, LANES, PRECISION, False)
    tl.store(out + row * width + column, total, (row < rows) & (column < width))


@jit("rows")
def _correlate_kernel(
    sums: tl.tuple,
    wides: tl.tuple,
    keeps: tl.tuple,
    thins: tl.tuple,
    widths: tl.tuple,
    rows: tl.tensor,
    SPAN: tl.constexpr,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    block, product = tl.program_id(0) // len(sums), tl.program_id(0) % len(sums)
    column = block * WIDTH + tl.arange(0, WIDTH)[:, None]
    lane, span = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :], tl.program_id(2)
    for i in tl.static_range(len(sums)):
        if (product == i) & (block * WIDTH < widths[i]):
            total = tl.zeros((WIDTH, LANES), tl.float32)
            for start in range(span * SPAN, tl.minimum(rows, (span + 1) * SPAN), ROWS):
                row = (start + tl.arange(0, ROWS)).to(tl.int64)
                narrow = tl.load(thins[i] + row[:, None] * RANK + lane, (row[:, None] < rows) & (lane < RANK), other=0)
                # Loaded transposed: Ampere doesn't pipeline a load through `tl.trans`.
                values = _load_wide(wides[i], keeps[i], row[None, :], column, rows, widths[i])
                total = tl.dot(values.to(narrow.dtype), narrow, total, PRECISION)
            places = _factor_offsets(lane, column, widths[i], RANK, i % 2 == 1)
            inside = (column < widths[i]) & (lane < RANK)
            tl.store(sums[i] + span.to(tl.int64) * RANK * widths[i] + places, total, inside)


def rank_options(thin: Tensor) -> tuple[int, int, str]:
    """RANK, LANES and PRECISION."""
    rank = thin.shape[1]
    return rank, 16 if rank <= 16 else 32, dot_precision() if thin.itemsize == 4 else "ieee"


def _widths(wides: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([wide.shape[1] for wide in wides])


def shrink(
    wides: tuple[Tensor, ...], keeps: Any, factors: tuple[Tensor, ...], scales: Any, is_b: bool, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    rows, rank, tile = wides[0].shape[0], factors[0].shape[is_b], _SHRINK_TILES[dtype.itemsize]
    thins = tuple([wide.new_empty((rows, rank), dtype=dtype) for wide in wides])
    options = rank_options(thins[0])
    grid = cdiv(rows, tile["ROWS"]) * len(wides), cdiv(rank, options[1])
    _shrink_kernel[grid](thins, wides, keeps, factors, scales, _widths(wides), rows, is_b, *options, **tile)
    return thins


def expand(outs: tuple[Tensor, ...], addends: Any, thins: tuple[Tensor, ...], factors: Any) -> tuple[Tensor, ...]:
    rows, widths, tile = thins[0].shape[0], _widths(outs), _EXPAND_TILES[thins[0].itemsize]
    grid = cdiv(rows, tile["ROWS"]), cdiv(max(widths), tile["WIDTH"]), len(outs)
    _expand_kernel[grid](outs, addends, thins, factors, widths, rows, *rank_options(thins[0]), **tile)
    return outs


def expand_sum(out: Tensor, addend: Tensor | None, thins: tuple[Tensor, ...], keeps: Any, factors: Any) -> Tensor:
    (rows, width), tile = out.shape, _EXPAND_SUM_TILES[thins[0].itemsize]
    grid = cdiv(rows, tile["ROWS"]), cdiv(width, tile["WIDTH"])
    _expand_sum_kernel[grid](out, addend, thins, keeps, factors, width, rows, *rank_options(thins[0]), **tile)
    return out


def correlate(wides: tuple[Tensor, ...], keeps: Any, thins: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    (rows, rank), widths, tile = thins[0].shape, _widths(wides), _CORRELATE_TILES[thins[0].itemsize]
    spans, options = cdiv(rows, _ROWS_PER_PARTIAL_SUM), rank_options(thins[0])
    stack = (spans,) if spans > 1 else ()  # no atomics, so that runs repeat exactly
    shapes = [(*stack, width, rank) if i % 2 else (*stack, rank, width) for i, width in enumerate(widths)]
    sums = tuple([thins[0].new_empty(shape, dtype=torch.float32) for shape in shapes])
    grid = cdiv(max(widths), tile["WIDTH"]) * len(wides), cdiv(rank, options[1]), spans
    _correlate_kernel[grid](sums, wides, keeps, thins, widths, rows, _ROWS_PER_PARTIAL_SUM, *options, **tile)
    return tuple([each.sum(0) for each in sums]) if stack else sums
