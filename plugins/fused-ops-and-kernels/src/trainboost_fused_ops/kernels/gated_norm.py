"""The gated norm. A program holds one group of channels, in some rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2

_MOST_PARTIAL_SUMS = 512


@triton.jit
def _normalised(x, gate, inside, group, eps, FIRST: tl.constexpr):
    values, gates = tl.load(x, inside, other=0).to(tl.float32), tl.load(gate, inside, other=0).to(tl.float32)
    sigmoid = tl.sigmoid(gates)
    silu = gates * sigmoid
    inner = values * silu if FIRST else values
    inverse_rms = tl.rsqrt(tl.sum(inner * inner, 1, keep_dims=True) / group + eps)
    return values, tl.where(inside, inner * inverse_rms, 0), inverse_rms, silu, sigmoid + silu * (1 - sigmoid)


@jit("rows")
def _forward_kernel(
    out, x, x_stride, gate, gate_stride, weight, rows, width, group, eps,
    FIRST: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, GROUP)[None, :]
    column, inside = tl.program_id(1) * group + lane, (row < rows) & (lane < group)
    inputs, gates = x + row * x_stride + column, gate + row * gate_stride + column
    _, normed, _, silu, _ = _normalised(inputs, gates, inside, group, eps, FIRST)
    normed *= tl.load(weight + column, lane < group, other=0).to(tl.float32)
    tl.store(out + row * width + column, normed if FIRST else normed * silu, inside)


@jit("rows")
def _backward_kernel(
    grad_x, grad_gate, partial_sums, grad, x, x_stride, gate, gate_stride, weight, rows, width, group, eps,
    FIRST: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, GROUP)[None, :]
    column, grad_weight = tl.program_id(1) * group + lane, tl.zeros((ROWS, GROUP), tl.float32)
    gain = tl.load(weight + column, lane < group, other=0).to(tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, place = (row < rows) & (lane < group), row * width + column
        inputs, gates = x + row * x_stride + column, gate + row * gate_stride + column
        values, normed, inverse_rms, silu, slope = _normalised(inputs, gates, inside, group, eps, FIRST)
        upstream = tl.load(grad + place, inside, other=0).to(tl.float32)
        gated = upstream if FIRST else upstream * silu
        inner = inverse_rms * (gated * gain - normed * tl.sum(gated * gain * normed, 1, keep_dims=True) / group)
        tl.store(grad_x + place, inner * silu if FIRST else inner, inside)
        tl.store(grad_gate + place, slope * (inner * values if FIRST else upstream * gain * normed), inside)
        grad_weight += gated * normed
    if partial_sums is not None:
        tl.store(partial_sums + tl.program_id(0) * width + column, tl.sum(grad_weight, 0, keep_dims=True), lane < group)


def _tiling(group: int, gates_first: bool) -> dict[str, int]:
    padded = next_power_of_2(group)
    warps = min(16, max(4, padded // 512))
    return {"FIRST": gates_first, "ROWS": max(1, 2048 // padded), "GROUP": padded, "num_warps": warps}


def forward(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool) -> Tensor:
    out, tiling = x.new_empty(x.shape), _tiling(group, gates_first)
    grid = cdiv(x.shape[0], tiling["ROWS"]), x.shape[1] // group
    _forward_kernel[grid](out, x, x.stride(0), gate, gate.stride(0), weight, *x.shape, group, eps, **tiling)
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool, need_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    grads, tiling = (x.new_empty(x.shape), gate.new_empty(x.shape)), _tiling(group, gates_first)
    programs, sums = cdiv(x.shape[0], tiling["ROWS"]), None
    if need_weight:
        programs = min(programs, _MOST_PARTIAL_SUMS)
        sums = x.new_empty(programs, x.shape[1], dtype=torch.float32)
    inputs = grad, x, x.stride(0), gate, gate.stride(0), weight, *x.shape, group, eps
    _backward_kernel[programs, x.shape[1] // group](*grads, sums, *inputs, **tiling)
    return *grads, None if sums is None else sums.sum(0)
