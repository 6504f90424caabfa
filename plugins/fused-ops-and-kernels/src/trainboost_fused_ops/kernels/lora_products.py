"""LoRA's products. They are bound by memory, so each reads its full-width inputs once, and masks them as it goes.

One launch serves several adapters: their tensors arrive as tuples, and each program works on one of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_kit.kernels.tensors import dot_precision

# By the item size of the products. Float32 products run outside the tensor cores, and need more registers.
_A_FORWARD_TILES = {2: {"ROWS": 32, "WIDTH": 128, "num_stages": 4}, 4: {"ROWS": 32, "WIDTH": 64}}
_B_FORWARD_TILES = {2: {"ROWS": 64, "WIDTH": 128, "num_stages": 1}, 4: {"ROWS": 16, "WIDTH": 64, "num_stages": 1}}
_INPUT_GRAD_TILES = {**_B_FORWARD_TILES, 2: {"ROWS": 16, "WIDTH": 256, "num_stages": 1}}
_WEIGHT_GRAD_TILES = {2: {"ROWS": 128, "WIDTH": 64, "num_stages": 3}, 4: {"ROWS": 32, "WIDTH": 128, "num_warps": 8}}
_ROWS_PER_PARTIAL_SUM = 8192

Tensors = tuple[Tensor, ...]


@triton.jit
def _load_masked(
    x: tl.tensor, mask: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor
) -> tl.tensor:
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * width + column, inside, other=0)
    if mask is not None:
        values = tl.where(tl.load(mask + row * width + column, inside, other=0), values, 0)
    return values


@triton.jit
def _factor_offsets(
    lane: tl.tensor, column: tl.tensor, width: tl.tensor, RANK: tl.constexpr, IS_B: tl.constexpr
) -> tl.tensor:
    """A is `[rank, width]`, and B is `[width, rank]`."""
    return column * RANK + lane if IS_B else lane * width + column


@triton.jit
def update_tile(
    low_rank: tl.tensor,
    mask: tl.tensor,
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
    """One tile of `mask * (low_rank @ factor)`, in float32. `row` and `column` are indices that broadcast."""
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for start in range(0, RANK, LANES):
        lane = start + tl.arange(0, LANES)
        values = tl.load(low_rank + row * RANK + lane[None, :], (row < rows) & (lane[None, :] < RANK), other=0)
        places = factor + _factor_offsets(lane[:, None], column, width, RANK, IS_B)
        weights = tl.load(places, (lane[:, None] < RANK) & (column < width), other=0)
        total = tl.dot(values, weights.to(values.dtype), total, PRECISION)
    if mask is not None:
        total = tl.where(tl.load(mask + row * width + column, (row < rows) & (column < width), other=0), total, 0)
    return total


@jit("rows")
def _a_forward_kernel(
    low_ranks: tl.tuple,
    inputs: tl.tuple,
    masks: tl.tuple,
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
    tile, adapter = tl.program_id(0) // len(low_ranks), tl.program_id(0) % len(low_ranks)
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    dtype: tl.constexpr = low_ranks[0].dtype.element_ty
    for i in tl.static_range(len(low_ranks)):
        if adapter == i:
            total = tl.zeros((ROWS, LANES), tl.float32)
            for start in range(0, widths[i], WIDTH):
                column = start + tl.arange(0, WIDTH)
                values = _load_masked(inputs[i], masks[i], row, column[None, :], rows, widths[i])
                places = factors[i] + _factor_offsets(lane, column[:, None], widths[i], RANK, IS_B)
                weights = tl.load(places, (column[:, None] < widths[i]) & (lane < RANK), other=0)
                total = tl.dot(values.to(dtype), weights.to(dtype), total, PRECISION)
            tl.store(low_ranks[i] + row * RANK + lane, total * scales[i], (row < rows) & (lane < RANK))


@jit("rows")
def _b_forward_kernel(
    outs: tl.tuple,
    addends: tl.tuple,
    low_ranks: tl.tuple,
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
            addend = _load_masked(addends[i], None, row, column, rows, widths[i])
            total = update_tile(
                low_ranks[i], None, factors[i], row, column, rows, widths[i], RANK, LANES, PRECISION, True
            )
            inside = (row < rows) & (column < widths[i])
            tl.store(outs[i] + row * widths[i] + column, total + addend.to(tl.float32), inside)


@jit("rows")
def _input_grad_kernel(
    out: tl.tensor,
    addend: tl.tensor,
    low_ranks: tl.tuple,
    masks: tl.tuple,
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
        total = _load_masked(addend, None, row, column, rows, width).to(tl.float32)
    for i in tl.static_range(len(low_ranks)):
        total += update_tile(
            low_ranks[i], masks[i], factors[i], row, column, rows, width, RANK, LANES, PRECISION, False
        )
    tl.store(out + row * width + column, total, (row < rows) & (column < width))


@jit("rows")
def _weight_grad_kernel(
    sums: tl.tuple,
    inputs: tl.tuple,
    masks: tl.tuple,
    low_ranks: tl.tuple,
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
                low_rank = tl.load(
                    low_ranks[i] + row[:, None] * RANK + lane, (row[:, None] < rows) & (lane < RANK), other=0
                )
                # Loaded transposed: Ampere doesn't pipeline a load through `tl.trans`.
                values = _load_masked(inputs[i], masks[i], row[None, :], column, rows, widths[i])
                total = tl.dot(values.to(low_rank.dtype), low_rank, total, PRECISION)
            places = _factor_offsets(lane, column, widths[i], RANK, i % 2 == 1)
            inside = (column < widths[i]) & (lane < RANK)
            tl.store(sums[i] + span.to(tl.int64) * RANK * widths[i] + places, total, inside)


def rank_options(low_rank: Tensor) -> tuple[int, int, str]:
    """RANK, LANES and PRECISION."""
    rank = low_rank.shape[1]
    return rank, 16 if rank <= 16 else 32, dot_precision() if low_rank.itemsize == 4 else "ieee"


def _widths(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([x.shape[1] for x in inputs])


def lora_a_forward(
    inputs: Tensors, masks: Any, factors: Tensors, scales: Any, is_b: bool, dtype: torch.dtype
) -> Tensors:
    rows, rank, tile = inputs[0].shape[0], factors[0].shape[is_b], _A_FORWARD_TILES[dtype.itemsize]
    low_ranks = tuple([x.new_empty(rows, rank, dtype=dtype) for x in inputs])
    options = rank_options(low_ranks[0])
    grid = cdiv(rows, tile["ROWS"]) * len(inputs), cdiv(rank, options[1])
    _a_forward_kernel[grid](low_ranks, inputs, masks, factors, scales, _widths(inputs), rows, is_b, *options, **tile)
    return low_ranks


def lora_b_forward(outs: Tensors, addends: Any, low_ranks: Tensors, factors: Any) -> Tensors:
    rows, widths, tile = low_ranks[0].shape[0], _widths(outs), _B_FORWARD_TILES[low_ranks[0].itemsize]
    grid = cdiv(rows, tile["ROWS"]), cdiv(max(widths), tile["WIDTH"]), len(outs)
    _b_forward_kernel[grid](outs, addends, low_ranks, factors, widths, rows, *rank_options(low_ranks[0]), **tile)
    return outs


def lora_input_grad(out: Tensor, addend: Tensor | None, low_ranks: Tensors, masks: Any, factors: Any) -> Tensor:
    (rows, width), tile = out.shape, _INPUT_GRAD_TILES[low_ranks[0].itemsize]
    grid = cdiv(rows, tile["ROWS"]), cdiv(width, tile["WIDTH"])
    _input_grad_kernel[grid](out, addend, low_ranks, masks, factors, width, rows, *rank_options(low_ranks[0]), **tile)
    return out


def lora_weight_grad(inputs: Tensors, masks: Any, low_ranks: Tensors) -> Tensors:
    (rows, rank), widths, tile = low_ranks[0].shape, _widths(inputs), _WEIGHT_GRAD_TILES[low_ranks[0].itemsize]
    spans, options = cdiv(rows, _ROWS_PER_PARTIAL_SUM), rank_options(low_ranks[0])
    stack = (spans,) if spans > 1 else ()  # no atomics, so that runs repeat exactly
    shapes = [(*stack, width, rank) if i % 2 else (*stack, rank, width) for i, width in enumerate(widths)]
    sums = tuple([low_ranks[0].new_empty(*shape, dtype=torch.float32) for shape in shapes])
    grid = cdiv(max(widths), tile["WIDTH"]) * len(inputs), cdiv(rank, options[1]), spans
    _weight_grad_kernel[grid](sums, inputs, masks, low_ranks, widths, rows, _ROWS_PER_PARTIAL_SUM, *options, **tile)
    return tuple([each.sum(0) for each in sums]) if stack else sums
