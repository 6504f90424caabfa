"""The gate and its gradient, in one pass each, and the pieces that the grouped product shares. See ops/gate.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit

_TILE = {"BLOCK": 512, "num_warps": 1}


@triton.jit
def open_gate(gate, up, linear, cubic, limit, shift) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """g, its sigmoid, and u. `tl.minimum` would swallow a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    return gate, tl.sigmoid(gate * (linear + cubic * gate * gate)), up


@triton.jit
def _load_halves(both, start, width, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column, pair = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
    if INTERLEAVED:
        gate, up = tl.split(tl.load(both + pair, pair < 2 * width, other=0).to(tl.float32).reshape(BLOCK, 2))
    else:
        gate = tl.load(both + column, column < width, other=0).to(tl.float32)
        up = tl.load(both + width + column, column < width, other=0).to(tl.float32)
    return gate, up


@jit()
def _forward_kernel(
    out, both, width, linear, cubic, limit, shift, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    gate, up = _load_halves(both + 2 * row * width, start, width, INTERLEAVED, BLOCK)
    g, sigmoid, u = open_gate(gate, up, linear, cubic, limit, shift)
    column = start + tl.arange(0, BLOCK)
    tl.store(out + row * width + column, g * sigmoid * u, column < width)


@jit()
def _backward_kernel(
    grad_both,
    grad_scales,
    out,
    grad,
    both,
    scales,
    order,
    width,
    linear,
    cubic,
    limit,
    shift,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    both, grad_both, scale = both + 2 * row * width, grad_both + 2 * row * width, tl.load(scales + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column, pair = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
        inside = column < width
        gate, up = _load_halves(both, start, width, INTERLEAVED, BLOCK)
        upstream = tl.load(grad + row * width + column, inside, other=0).to(tl.float32)
        g, sigmoid, u = open_gate(gate, up, linear, cubic, limit, shift)
        if out is not None:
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
    tl.store(grad_scales + tl.load(order + row), tl.sum(total))


def forward(both: Tensor, gate: Any) -> Tensor:
    rows, width = both.shape[0], both.shape[1] // 2
    out = both.new_empty(rows, width)
    _forward_kernel[(rows, cdiv(width, _TILE["BLOCK"]))](out, both, width, *gate, **_TILE)
    return out


def backward(grad: Tensor, both: Tensor, scales: Tensor, order: Tensor, gate: Any, again: bool) -> tuple[Any, ...]:
    found = torch.empty_like(grad) if again else None, torch.empty_like(both), torch.empty_like(scales)
    _backward_kernel[(grad.shape[0],)](*found[1:], found[0], grad, both, scales, order, grad.shape[1], *gate, **_TILE)
    return found
