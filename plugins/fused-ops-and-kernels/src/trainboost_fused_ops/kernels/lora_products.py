"""LoRA's products. They are bound by memory, so each reads its full-width inputs once, and masks them as it goes.

One launch serves several adapters: their tensors arrive as tuples, and each program works on one of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_kit.kernels.tensors import dot_precision


class Tile(NamedTuple):
    rows: int
    width: int
    options: dict[str, int]


# By the item size of the products. Float32 products run outside the tensor cores, and need more registers.
_A_FORWARD_TILES = {2: Tile(32, 128, {"num_stages": 4}), 4: Tile(32, 64, {})}
_B_FORWARD_TILES = {2: Tile(64, 128, {"num_stages": 1}), 4: Tile(16, 64, {"num_stages": 1})}
_INPUT_GRAD_TILES = {**_B_FORWARD_TILES, 2: Tile(16, 256, {"num_stages": 1})}
_WEIGHT_GRAD_TILES = {2: Tile(128, 64, {"num_stages": 3}), 4: Tile(32, 128, {"num_warps": 8})}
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


def tiling(tiles: dict[int, Tile], low_rank: Tensor) -> tuple[int, Tile, int, tuple[Any, ...]]:
    """The rows, the tile, the blocks of LANES in the rank, and the constants from RANK on."""
    (rows, rank), size = low_rank.shape, low_rank.itemsize
    tile, lanes, precision = tiles[size], 16 if rank <= 16 else 32, dot_precision() if size == 4 else "ieee"
    return rows, tile, cdiv(rank, lanes), (rank, lanes, precision, tile.rows, tile.width)


def _widths(inputs: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([x.shape[1] for x in inputs])


def lora_a_forward(
    inputs: Tensors, masks: Any, factors: Tensors, scales: Any, is_b: bool, dtype: torch.dtype
) -> Tensors:
    shape = inputs[0].shape[0], factors[0].shape[is_b]
    low_ranks = tuple([x.new_empty(*shape, dtype=dtype) for x in inputs])
    rows, tile, blocks, constants = tiling(_A_FORWARD_TILES, low_ranks[0])
    launch = _a_forward_kernel[cdiv(rows, tile.rows) * len(inputs), blocks]
    launch(low_ranks, inputs, masks, factors, scales, _widths(inputs), rows, is_b, *constants, **tile.options)
    return low_ranks


def lora_b_forward(outs: Tensors, addends: Any, low_ranks: Tensors, factors: Any) -> Tensors:
    (rows, tile, _, constants), widths = tiling(_B_FORWARD_TILES, low_ranks[0]), _widths(outs)
    grid = cdiv(rows, tile.rows), cdiv(max(widths), tile.width), len(outs)
    _b_forward_kernel[grid](outs, addends, low_ranks, factors, widths, rows, *constants, **tile.options)
    return outs


def lora_input_grad(out: Tensor, addend: Tensor | None, low_ranks: Tensors, masks: Any, factors: Any) -> Tensor:
    (rows, tile, _, constants), width = tiling(_INPUT_GRAD_TILES, low_ranks[0]), out.shape[1]
    grid = cdiv(rows, tile.rows), cdiv(width, tile.width)
    _input_grad_kernel[grid](out, addend, low_ranks, masks, factors, width, rows, *constants, **tile.options)
    return out


def lora_weight_grad(inputs: Tensors, masks: Any, low_ranks: Tensors) -> Tensors:
    (rows, tile, blocks, constants), widths = tiling(_WEIGHT_GRAD_TILES, low_ranks[0]), _widths(inputs)
    rank, spans = constants[0], cdiv(rows, _ROWS_PER_PARTIAL_SUM)
    stack = (spans,) if spans > 1 else ()  # no atomics, so that runs repeat exactly
    shapes = [(*stack, width, rank) if i % 2 else (*stack, rank, width) for i, width in enumerate(widths)]
    sums = tuple([low_ranks[0].new_empty(*shape, dtype=torch.float32) for shape in shapes])
    launch = _weight_grad_kernel[cdiv(max(widths), tile.width) * len(inputs), blocks, spans]
    launch(sums, inputs, masks, low_ranks, widths, rows, _ROWS_PER_PARTIAL_SUM, *constants, **tile.options)
    return tuple([each.sum(0) for each in sums]) if stack else sums
