"""The gate and its gradient, in one pass each, and the pieces that the grouped product shares. See ops/gate.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit

_TILE = {"BLOCK": 512, "num_warps": 1}


@triton.jit
def gate_terms(gate, up, linear, cubic, limit, shift) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """g, its sigmoid, and u. It clamps with `tl.where`, since `tl.minimum` would hide a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift
    return gate, tl.sigmoid(gate * (linear + cubic * gate * gate)), up


@triton.jit
def _load_halves(gate_up, start, width, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column, pair = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
    if INTERLEAVED:
        gate, up = tl.split(tl.load(gate_up + pair, pair < 2 * width, other=0).to(tl.float32).reshape(BLOCK, 2))
    else:
        gate = tl.load(gate_up + column, column < width, other=0).to(tl.float32)
        up = tl.load(gate_up + width + column, column < width, other=0).to(tl.float32)
    return gate, up


@jit()
def _forward_kernel(
    out, gate_up, width, linear, cubic, limit, shift, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    gate, up = _load_halves(gate_up + 2 * row * width, start, width, INTERLEAVED, BLOCK)
    g, sigmoid, u = gate_terms(gate, up, linear, cubic, limit, shift)
    column = start + tl.arange(0, BLOCK)
    tl.store(out + row * width + column, g * sigmoid * u, column < width)


@jit()
def _backward_kernel(
    grad_gate_up,
    grad_scales,
    out,
    grad,
    gate_up,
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
    gate_up, grad_gate_up, scale = gate_up + 2 * row * width, grad_gate_up + 2 * row * width, tl.load(scales + row)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        column, pair = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
        inside = column < width
        gate, up = _load_halves(gate_up, start, width, INTERLEAVED, BLOCK)
        upstream = tl.load(grad + row * width + column, inside, other=0).to(tl.float32)
        g, sigmoid, u = gate_terms(gate, up, linear, cubic, limit, shift)
        if out is not None:
            tl.store(out + row * width + column, scale * g * sigmoid * u, inside)
        total += upstream * g * sigmoid * u
        slope = sigmoid + g * sigmoid * (1 - sigmoid) * (linear + 3 * cubic * g * g)
        grad_gate = tl.where(gate > limit, 0, scale * upstream * slope * u)
        grad_up = tl.where(tl.abs(up) > limit, 0, scale * upstream * g * sigmoid)
        if INTERLEAVED:
            tl.store(grad_gate_up + pair, tl.interleave(grad_gate, grad_up), pair < 2 * width)
        else:
            tl.store(grad_gate_up + column, grad_gate, inside)
            tl.store(grad_gate_up + width + column, grad_up, inside)
    tl.store(grad_scales + tl.load(order + row), tl.sum(total))


def forward(gate_up: Tensor, gate: Any) -> Tensor:
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _forward_kernel[(rows, cdiv(width, _TILE["BLOCK"]))](out, gate_up, width, *gate, **_TILE)
    return out


def backward(
    grad: Tensor, gate_up: Tensor, scales: Tensor, order: Tensor, gate: Any, needs_hidden: bool
) -> tuple[Any, ...]:
    hidden = torch.empty_like(grad) if needs_hidden else None
    grad_gate_up, grad_scales = torch.empty_like(gate_up), torch.empty_like(scales)
    inputs = grad, gate_up, scales, order, grad.shape[1]
    _backward_kernel[(grad.shape[0],)](grad_gate_up, grad_scales, hidden, *inputs, *gate, **_TILE)
    return hidden, grad_gate_up, grad_scales
