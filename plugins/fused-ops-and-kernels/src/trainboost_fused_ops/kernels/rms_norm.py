"""RMSNorm. A program holds whole rows: one wide row, or several narrow ones such as Qwen3's per-head norms."""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2

_MOST_PARTIAL_SUMS = 512  # enough programs to fill any GPU, and few enough that adding their sums is free


@jit("rows")
def _forward_kernel(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < width)
    values = tl.load(x + row * x_stride + column, inside, other=0).to(tl.float32)
    gain = offset + tl.load(weight + column, column < width, other=0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    tl.store(out + row * width + column, values * inverse_rms * gain, inside)


@jit("rows")
def _backward_kernel(
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    column = tl.arange(0, WIDTH)[None, :]
    gain = offset + tl.load(weight + column, column < width, other=0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < width)
        values = tl.load(x + row * x_stride + column, inside, other=0).to(tl.float32)
        upstream = tl.load(grad + row * grad_stride + column, inside, other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
        normed = tl.where(inside, values * inverse_rms, 0)
        scaled = upstream * gain
        along = tl.sum(scaled * normed, 1, keep_dims=True) / width
        tl.store(grad_x + row * width + column, inverse_rms * (scaled - normed * along), inside)
        grad_weight += upstream * normed
    if partial_sums is not None:
        sums = tl.sum(grad_weight, 0, keep_dims=True)
        tl.store(partial_sums + tl.program_id(0) * width + column, sums, column < width)


@cache
def _tiling(width: int) -> tuple[int, int, int]:
    """ROWS, WIDTH and the warps."""
    padded = next_power_of_2(width)
    return max(1, 4096 // padded), padded, min(16, max(8, padded // 512))


def _row_stride(x: Tensor, width: int) -> int:
    return width if x.is_contiguous() else x.stride(0)


def forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    width = weight.numel()
    rows, (tile_rows, padded, warps) = x.numel() // width, _tiling(width)
    out, grid = x.new_empty(*x.shape, dtype=dtype), (cdiv(rows, tile_rows),)
    inputs = x, _row_stride(x, width), weight, rows, width, eps, offset
    _forward_kernel[grid](out, *inputs, tile_rows, padded, num_warps=warps)
    return out


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor | None]:
    width = weight.numel()
    rows, (tile_rows, padded, warps) = x.numel() // width, _tiling(width)
    grad_x, programs, sums = x.new_empty(*x.shape), cdiv(rows, tile_rows), None
    if need_weight:
        programs = min(programs, _MOST_PARTIAL_SUMS)
        sums = x.new_empty(programs, width, dtype=torch.float32)
    inputs = grad, _row_stride(grad, width), x, _row_stride(x, width), weight, rows, width, eps, offset
    _backward_kernel[(programs,)](grad_x, sums, *inputs, tile_rows, padded, num_warps=warps)
    return grad_x, None if sums is None else sums.sum(0)
