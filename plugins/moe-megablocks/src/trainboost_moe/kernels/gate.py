"""The gate's gradient in one pass, and the pieces that the grouped product shares. See ops/gate.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def open_gate(
    gate: tl.tensor, up: tl.tensor, linear: float, cubic: float, limit: float, shift: float
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """g, its sigmoid, and u. `tl.minimum` would swallow a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    return gate, tl.sigmoid(gate * (linear + cubic * gate * gate)), up


@triton.jit
def _backward_kernel(
    out: tl.tensor,
    grad_both: tl.tensor,
    grad_scales: tl.tensor,
    grad: tl.tensor,
    both: tl.tensor,
    scales: tl.tensor,
    width: int,
    linear: float,
    cubic: float,
    limit: float,
    shift: float,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    both, grad_both, scale = both + 2 * row * width, grad_both + 2 * row * width, tl.load(scales + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column, pair = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
        inside = column < width
        if INTERLEAVED:
            gate, up = tl.split(tl.load(both + pair, pair < 2 * width, other=0).to(tl.float32).reshape(BLOCK, 2))
        else:
            gate = tl.load(both + column, inside, other=0).to(tl.float32)
            up = tl.load(both + width + column, inside, other=0).to(tl.float32)
        upstream = tl.load(grad + row * width + column, inside, other=0).to(tl.float32)
        g, sigmoid, u = open_gate(gate, up, linear, cubic, limit, shift)
        tl.store(out + row * width + column, scale * g * sigmoid * u, inside)
        total += upstream * g * sigmoid * u
        slope = sigmoid + g * sigmoid * (1 - sigmoid) * (linear + 3 * cubic * g * g)
        grad_gate = tl.where(gate > limit, 0, scale * upstream * slope * u)
        grad_up = tl.where(tl.abs(up) > limit, 0, scale * upstream * g * sigmoid)
        if INTERLEAVED:
            tl.store(grad_both + pair, tl.interleave(grad_gate, grad_up), pair < 2 * width)
        else:
            tl.store(grad_both + column, grad_gate, inside)
            tl.store(grad_both + width + column, grad_up, inside)
    tl.store(grad_scales + row, tl.sum(total))


def backward(grad: Tensor, both: Tensor, scales: Tensor, gate: Any) -> tuple[Tensor, Tensor, Tensor]:
    found = torch.empty_like(grad), torch.empty_like(both), torch.empty_like(scales)
    _backward_kernel[(len(grad),)](*found, grad, both, scales, grad.shape[1], *gate, BLOCK=1024, num_warps=2)
    return found
