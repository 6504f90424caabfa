"""The gated activation, with the LoRA updates of its inputs added as it loads them. See ops/lora_mlp.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_fused_ops.kernels.lora_products import Tile, tiling, update_tile
from trainboost_kit.kernels.launching import cdiv, jit

# By the item size of the products.
_FORWARD_TILES = {2: Tile(64, 64, {"num_stages": 1}), 4: Tile(16, 64, {"num_stages": 1})}
_BACKWARD_TILES = {2: Tile(16, 128, {"num_stages": 1}), 4: Tile(16, 64, {"num_stages": 1})}

Pair = tuple[Tensor, Tensor]


@triton.jit
def _adapted(
    base: tl.tensor,
    low_rank: tl.tensor,
    lora_b: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    values = tl.load(base + row * width + column, (row < rows) & (column < width), other=0).to(tl.float32)
    return values + update_tile(low_rank, None, lora_b, row, column, rows, width, RANK, LANES, DOT, True)


@jit("rows")
def _forward_kernel(
    hidden: tl.tensor,
    bases: tl.tuple,
    low_ranks: tl.tuple,
    lora_bs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, WIDTH)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    g = _adapted(bases[0], low_ranks[0], lora_bs[0], row, column, rows, width, RANK, LANES, PRECISION)
    u = _adapted(bases[1], low_ranks[1], lora_bs[1], row, column, rows, width, RANK, LANES, PRECISION)
    gated = g * tl.sigmoid(g * (linear + cubic * g * g)) * u
    tl.store(hidden + row * width + column, gated, (row < rows) & (column < width))


@jit("rows")
def _backward_kernel(
    grad: tl.tensor,
    grad_up: tl.tensor,
    hidden: tl.tensor,
    grad_low_rank: tl.tensor,
    mask: tl.tensor,
    lora_a: tl.tensor,
    bases: tl.tuple,
    low_ranks: tl.tuple,
    lora_bs: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    RANK: tl.constexpr,
    LANES: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, WIDTH)
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    places, inside = row * width + column, (row < rows) & (column < width)
    upstream = tl.load(grad + places, inside, other=0).to(tl.float32)
    g = _adapted(bases[0], low_ranks[0], lora_bs[0], row, column, rows, width, RANK, LANES, PRECISION)
    u = _adapted(bases[1], low_ranks[1], lora_bs[1], row, column, rows, width, RANK, LANES, PRECISION)
    upstream += update_tile(grad_low_rank, mask, lora_a, row, column, rows, width, RANK, LANES, PRECISION, False)
    s = tl.sigmoid(g * (linear + cubic * g * g))
    slope = s + g * s * (1 - s) * (linear + 3 * cubic * g * g)
    tl.store(grad + places, upstream * u * slope, inside)
    tl.store(grad_up + places, upstream * g * s, inside)
    tl.store(hidden + places, g * s * u, inside)


def forward(bases: Pair, low_ranks: Pair, lora_bs: Pair, linear: float, cubic: float) -> Tensor:
    (rows, tile, _, constants), hidden = tiling(_FORWARD_TILES, low_ranks[0]), torch.empty_like(bases[0])
    width = hidden.shape[1]
    grid = (cdiv(rows, tile.rows) * cdiv(width, tile.width),)
    _forward_kernel[grid](hidden, bases, low_ranks, lora_bs, rows, width, linear, cubic, *constants, **tile.options)
    return hidden


def backward(
    grad: Tensor,
    grad_low_rank: Tensor,
    mask: Tensor | None,
    lora_a: Tensor,
    bases: Pair,
    low_ranks: Pair,
    lora_bs: Pair,
    linear: float,
    cubic: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, tile, _, constants), width = tiling(_BACKWARD_TILES, grad_low_rank), grad.shape[1]
    results = grad, torch.empty_like(grad), torch.empty_like(grad)
    grid = (cdiv(rows, tile.rows) * cdiv(width, tile.width),)
    inputs = grad_low_rank, mask, lora_a, bases, low_ranks, lora_bs, rows, width, linear, cubic
    _backward_kernel[grid](*results, *inputs, *constants, **tile.options)
    return results
