"""RoPE. A program rotates a block of one token's query heads and key heads, which share that token's angles."""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2


@jit("tokens")
def _rotate_kernel(
    outs: tl.tuple,
    xs: tl.tuple,
    heads: tl.tuple,
    batch_strides: tl.tuple,
    head_strides: tl.tuple,
    token_strides: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_batch_stride: tl.tensor,
    tokens: tl.tensor,
    TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    sample, token = row // tokens, row % tokens
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]

    column = tl.arange(0, HALF_BLOCK)[None, :]
    angle = sample * angle_batch_stride + token * 2 * HALF + column
    cos1 = tl.load(cos + angle, column < HALF, other=0).to(tl.float32)
    cos2 = tl.load(cos + angle + HALF, column < HALF, other=0).to(tl.float32)
    sin1 = tl.load(sin + angle, column < HALF, other=0).to(tl.float32)
    sin2 = tl.load(sin + angle + HALF, column < HALF, other=0).to(tl.float32)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1

    for i in tl.static_range(len(xs)):
        source = xs[i] + sample * batch_strides[i] + token * token_strides[i] + head * head_strides[i]
        target = outs[i] + (row * heads[i] + head) * WIDTH
        inside = (head < heads[i]) & (column < HALF)
        x1 = tl.load(source + column, inside, other=0).to(tl.float32)
        x2 = tl.load(source + column + HALF, inside, other=0).to(tl.float32)
        tl.store(target + column, x1 * cos1 - x2 * sin1, inside)
        tl.store(target + column + HALF, x2 * cos2 + x1 * sin2, inside)
        if REST_BLOCK > 0:
            rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
            passing = (head < heads[i]) & (rest < WIDTH)
            tl.store(target + rest, tl.load(source + rest, passing, other=0).to(tl.float32), passing)


@cache
def _tiling(heads: tuple[int, ...], width: int, half: int) -> tuple[int, tuple[int, ...], int]:
    """The blocks of heads, the constants from WIDTH on, and the warps."""
    half_block = next_power_of_2(half)
    head_block = min(next_power_of_2(max(heads)), max(1, 1024 // half_block))
    rest_block = next_power_of_2(width - 2 * half) if width > 2 * half else 0
    warps = max(1, head_block * half_block // 512)  # eight values a lane, even in a warp of 64
    return cdiv(max(heads), head_block), (width, half, head_block, half_block, rest_block), warps


def rotate(
    xs: tuple[Tensor, ...], cos: Tensor, sin: Tensor, transposed: bool, dtypes: tuple[torch.dtype, ...]
) -> tuple[Tensor, ...]:
    (batch, _, tokens, width), (samples, _, rotated), columns = xs[0].shape, cos.shape, []
    for x, dtype in zip(xs, dtypes, strict=True):
        shape, (batch_stride, head_stride, token_stride, _) = x.shape, x.stride()
        token_size = shape[1] * width
        out = x.new_empty_strided(shape, (tokens * token_size, width, token_size, 1), dtype=dtype)
        # One sample needs no stride, and each length might compile anew.
        columns.append((out, x, shape[1], batch_stride if batch > 1 else 0, head_stride, token_stride))
    outs, xs, heads, *strides = zip(*columns, strict=True)
    blocks, constants, warps = _tiling(heads, width, rotated // 2)
    angles = cos, sin, cos.stride(0) if samples > 1 else 0
    _rotate_kernel[batch * tokens, blocks](
        outs, xs, heads, *strides, *angles, tokens, transposed, *constants, num_warps=warps
    )
    return outs
