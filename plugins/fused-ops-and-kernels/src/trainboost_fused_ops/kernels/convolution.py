"""The causal convolution. Each row gathers its gradient from the outputs that read it, so no atomics are needed."""

import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.launching import cdiv, jit

_TILE = {"ROWS": 16, "CHANNELS": 128, "num_warps": 4}


@triton.jit
def _tile(rows, channels, ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return row, column, (row < rows) & (column < channels)


@triton.jit
def _tap(x, x_stride, taps, row, column, rows, channels, j, WIDTH: tl.constexpr):
    source = tl.load(taps + row * WIDTH + j, row < rows, other=-1).to(tl.int64)
    return tl.load(x + source * x_stride + column, (source >= 0) & (column < channels), other=0).to(tl.float32)


@triton.jit
def _sums(x, x_stride, filters, taps, row, column, rows, channels, WIDTH: tl.constexpr):
    sums = tl.load(filters + WIDTH * channels + column, column < channels, other=0)
    for j in tl.static_range(WIDTH):
        weight = tl.load(filters + j * channels + column, column < channels, other=0)
        sums = sums + weight * _tap(x, x_stride, taps, row, column, rows, channels, j, WIDTH)
    return sums


@jit("rows")
def _forward_kernel(
    out, x, x_stride, filters, taps, rows, channels,
    WIDTH: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(rows, channels, ROWS, CHANNELS)
    sums = _sums(x, x_stride, filters, taps, row, column, rows, channels, WIDTH)
    tl.store(out + row * channels + column, sums * tl.sigmoid(sums) if SILU else sums, inside)


@jit("rows")
def _sum_gradient_kernel(
    grad_sums, partial_sums, grad, x, x_stride, filters, taps, rows, channels,
    WIDTH: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(rows, channels, ROWS, CHANNELS)
    upstream = tl.load(grad + row * channels + column, inside, other=0).to(tl.float32)
    if SILU:
        sums = _sums(x, x_stride, filters, taps, row, column, rows, channels, WIDTH)
        sigmoid = tl.sigmoid(sums)
        upstream *= sigmoid * (1 + sums * (1 - sigmoid))
    tl.store(grad_sums + row * channels + column, upstream, inside)
    if partial_sums is not None:
        own = partial_sums + tl.program_id(0).to(tl.int64) * (WIDTH + 1) * channels + column
        for j in tl.static_range(WIDTH):
            terms = upstream * _tap(x, x_stride, taps, row, column, rows, channels, j, WIDTH)
            tl.store(own + j * channels, tl.sum(terms, 0, keep_dims=True), column < channels)
        tl.store(own + WIDTH * channels, tl.sum(upstream, 0, keep_dims=True), column < channels)


@jit("rows")
def _input_gradient_kernel(
    grad_x, grad_sums, filters, starts, places, rows, channels,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(rows, channels, ROWS, CHANNELS)
    first = tl.load(starts + row, row < rows, other=0)
    count, total = tl.load(starts + row + 1, row < rows, other=0) - first, tl.zeros((ROWS, CHANNELS), tl.float32)
    for reader in range(tl.max(count)):
        place, reads = tl.load(places + first + reader, reader < count, other=0), inside & (reader < count)
        weight = tl.load(filters + place % WIDTH * channels + column, reads, other=0)
        total += weight * tl.load(grad_sums + (place // WIDTH).to(tl.int64) * channels + column, reads, other=0)
    tl.store(grad_x + row * channels + column, total, inside)


def _grid(out: Tensor) -> tuple[int, int]:
    return cdiv(out.shape[0], _TILE["ROWS"]), cdiv(out.shape[1], _TILE["CHANNELS"])


def forward(x: Tensor, filters: Tensor, segments: Segments, has_silu: bool) -> Tensor:
    width, out = len(filters) - 1, x.new_empty(len(segments.previous), x.shape[1])
    inputs = x, x.stride(0), filters, segments.taps(width, x.device), *out.shape
    _forward_kernel[_grid(out)](out, *inputs, WIDTH=width, SILU=has_silu, **_TILE)
    return out


def backward(
    grad: Tensor, x: Tensor, filters: Tensor, segments: Segments, has_silu: bool, need_filters: bool
) -> tuple[Tensor, Tensor | None]:
    width, grad_sums, grad_x = len(filters) - 1, filters.new_empty(grad.shape), x.new_empty(x.shape)
    sums = filters.new_empty(_grid(grad)[0], *filters.shape) if need_filters else None
    inputs = grad, x, x.stride(0), filters, segments.taps(width, x.device), *grad.shape
    _sum_gradient_kernel[_grid(grad)](grad_sums, sums, *inputs, WIDTH=width, SILU=has_silu, **_TILE)
    readers = segments.readers_of_rows(width, x.device)
    _input_gradient_kernel[_grid(x)](grad_x, grad_sums, filters, *readers, *x.shape, WIDTH=width, **_TILE)
    return grad_x, None if sums is None else sums.sum(0)
