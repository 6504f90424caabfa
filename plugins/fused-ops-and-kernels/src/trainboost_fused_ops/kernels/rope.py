"""RoPE. A program rotates a block of one token's heads, which share that token's angles."""

import torch
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2


@jit("tokens")
def _rotate_kernel(
    out: tl.tensor,
    x: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_batch_stride: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    sample, token = row // tokens, row % tokens
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    source = x + sample * batch_stride + token * token_stride + head * head_stride
    target = out + (row * heads + head) * WIDTH

    column = tl.arange(0, HALF_BLOCK)[None, :]
    angle = sample * angle_batch_stride + token * 2 * HALF + column
    cos1 = tl.load(cos + angle, column < HALF, other=0).to(tl.float32)
    cos2 = tl.load(cos + angle + HALF, column < HALF, other=0).to(tl.float32)
    sin1 = tl.load(sin + angle, column < HALF, other=0).to(tl.float32)
    sin2 = tl.load(sin + angle + HALF, column < HALF, other=0).to(tl.float32)
    if TRANSPOSED:
        sin1, sin2 = -sin2, -sin1
    inside = (head < heads) & (column < HALF)
    x1 = tl.load(source + column, inside, other=0).to(tl.float32)
    x2 = tl.load(source + column + HALF, inside, other=0).to(tl.float32)
    tl.store(target + column, x1 * cos1 - x2 * sin1, inside)
    tl.store(target + column + HALF, x2 * cos2 + x1 * sin2, inside)

    if REST_BLOCK > 0:
        rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
        passing = (head < heads) & (rest < WIDTH)
        tl.store(target + rest, tl.load(source + rest, passing, other=0).to(tl.float32), passing)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    batch, heads, tokens, width = x.shape
    half = cos.shape[2] // 2
    out = x.new_empty(batch, tokens, heads, width, dtype=dtype)
    half_block = next_power_of_2(half)
    head_block = min(next_power_of_2(heads), max(1, 1024 // half_block))
    _rotate_kernel[batch * tokens, cdiv(heads, head_block)](
        out,
        x,
        x.stride(0) if batch > 1 else 0,  # unused with one sample, and each length might compile anew
        *x.stride()[1:3],
        cos,
        sin,
        cos.stride(0) if cos.shape[0] > 1 else 0,
        heads,
        tokens,
        WIDTH=width,
        HALF=half,
        TRANSPOSED=transposed,
        HEAD_BLOCK=head_block,
        HALF_BLOCK=half_block,
        REST_BLOCK=next_power_of_2(width - 2 * half) if width > 2 * half else 0,
        num_warps=max(1, head_block * half_block // 512),  # eight values a lane, even in a warp of 64
    )
    return out
