"""Launchers for the float32 CPU kernels in csrc/. Each has the signature of its reference in ops/."""

from typing import Any

import torch
from torch import Tensor

from trainboost.kit.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_fused_ops", "cpu_kernels")

_ROWS_PER_PARTIAL_SUM = 32
_THIN = 64  # above this rank, BLAS is as fast or faster


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape)
    LIBRARY.call("rms_norm_forward", out, x, x.stride(0), weight, *x.shape, eps, offset)
    return out.to(dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor]:
    groups = -(-len(x) // _ROWS_PER_PARTIAL_SUM)
    grad_x = x.new_empty(x.shape)
    sums = x.new_zeros(groups, x.shape[1]) if need_weight else None
    inputs = grad, grad.stride(0), x, x.stride(0), weight
    LIBRARY.call("rms_norm_backward", grad_x, sums, *inputs, *x.shape, groups, eps, offset)
    return grad_x, x.new_empty(0) if sums is None else sums.sum(0)


def rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    batch, heads, tokens, width = x.shape
    out = x.new_empty(batch, tokens, heads, width)
    angles = cos, sin, cos.stride(0) if len(cos) > 1 else 0
    LIBRARY.call("rope", out, x, *x.stride()[:3], *angles, *x.shape, cos.shape[2] // 2, transposed)
    return out.to(dtype)


def gated_forward(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    out = gate.new_empty(gate.shape)
    LIBRARY.call("gated_forward", out, gate, gate.stride(0), up, up.stride(0), *gate.shape, linear, cubic)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> tuple[Tensor, Tensor]:
    outputs = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    inputs = grad, grad.stride(0), gate, gate.stride(0), up, up.stride(0)
    LIBRARY.call("gated_backward", *outputs, *inputs, *gate.shape, linear, cubic)
    return outputs


def score(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, ...]:
    log_probs, entropy, log_total, miss = (logits.new_empty(len(logits)) for _ in range(4))
    outputs = log_probs, entropy, torch.empty_like(labels, dtype=torch.bool), log_total, miss
    LIBRARY.call("score", *outputs, logits, logits.stride(0), labels, *logits.shape, scale, softcap or 0.0)
    return outputs


def score_gradient(
    out: Tensor,
    logits: Tensor,
    labels: Tensor,
    log_total: Tensor,
    miss: Tensor,
    weights: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:
    inputs = logits, logits.stride(0), labels, log_total, miss, weights
    LIBRARY.call("score_gradient", out, *inputs, *logits.shape, scale, softcap or 0.0)
    return out


def shrink(wides: Any, keeps: Any, factors: Any, scales: Any, is_b: bool, dtype: torch.dtype) -> tuple[Tensor, ...]:
    weights = [factor.t() if is_b else factor for factor in factors]
    return tuple(thin.to(dtype) for thin in map(_shrink, map(_masked, wides, keeps), weights, scales))


def _shrink(wide: Tensor, weight: Tensor, scale: float) -> Tensor:
    if len(weight) > _THIN:
        return (wide @ weight.t()).mul_(scale)
    thin = wide.new_empty(len(wide), len(weight))
    LIBRARY.call("shrink", thin, wide, wide.stride(0), weight, *weight.stride(), *wide.shape, len(weight), scale)
    return thin


def correlate(wides: Any, keeps: Any, thins: Any) -> tuple[Tensor, ...]:
    products = map(_correlate, map(_masked, wides, keeps), thins)
    return tuple((each if i % 2 else each.t()).contiguous() for i, each in enumerate(products))


def _correlate(wide: Tensor, thin: Tensor) -> Tensor:
    if thin.shape[1] > _THIN:
        return (thin.t() @ wide).t()
    out = wide.new_empty(wide.shape[1], thin.shape[1])
    LIBRARY.call("correlate", out, wide, wide.stride(0), thin, *wide.shape, thin.shape[1])
    return out


def _masked(wide: Tensor, keep: Tensor | None) -> Tensor:
    return wide if keep is None else wide.where(keep, 0).contiguous()
