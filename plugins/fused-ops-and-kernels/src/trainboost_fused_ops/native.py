"""Launchers for the CPU kernels in csrc/. Each has the signature of its reference in ops/."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.native import NativeLibrary, contiguous_matrices

LIBRARY = NativeLibrary("trainboost_fused_ops", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))

Tensors = tuple[Tensor, ...]
Masks = tuple[Tensor | None, ...]

GENERATOR_BYTES = 5056  # the size of the state whose layout csrc/dropout.cpp knows
_ROWS_PER_PARTIAL_SUM = 32


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    LIBRARY.call("rms_norm_forward", [out], [x], [weight[None]], eps, offset)
    return out


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor]:
    groups = -(-len(x) // _ROWS_PER_PARTIAL_SUM)
    grad_x = x.new_empty(x.shape)
    sums = x.new_zeros(groups, x.shape[1], dtype=torch.float32) if need_weight else None
    LIBRARY.call("rms_norm_backward", [grad_x], sums, [grad], [x], [weight[None]], groups, eps, offset)
    return grad_x, x.new_empty(0, dtype=torch.float32) if sums is None else sums.sum(0)


def rope(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
    batch, heads, tokens, width = x.shape
    out = x.new_empty(batch, tokens, heads, width, dtype=dtype)
    angles = [cos.flatten(0, 1)], [sin.flatten(0, 1)]
    LIBRARY.call("rope", [out.view(-1, width)], [x[0, :, 0]], x.stride(0), x.stride(2), *angles, tokens, transposed)
    return out


def gated_forward(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    out = gate.new_empty(gate.shape)
    LIBRARY.call("gated_forward", [out], [gate], [up], linear, cubic)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    LIBRARY.call("gated_backward", [grad_gate], [grad_up], [grad], [gate], [up], linear, cubic)
    return grad_gate, grad_up


def lora_gated_forward(bases: Tensors, thins: Tensors, lora_bs: Tensors, linear: float, cubic: float) -> Tensor:
    out = torch.empty_like(bases[0])
    LIBRARY.call("lora_gated_forward", [out], bases, thins, lora_bs, linear, cubic)
    return out


def lora_gated_backward(
    grad: Tensor,
    grad_thin: Tensor,
    keep: Tensor | None,
    lora_a: Tensor,
    bases: Tensors,
    thins: Tensors,
    lora_bs: Tensors,
    linear: float,
    cubic: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_up, hidden = torch.empty_like(grad), torch.empty_like(grad)
    down = [grad_thin], [keep], [lora_a]
    LIBRARY.call("lora_gated_backward", [grad], [grad_up], [hidden], *down, bases, thins, lora_bs, linear, cubic)
    return grad, grad_up, hidden


def score(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> Tensors:
    dtypes = torch.float32, torch.float32, torch.bool, *[torch.float32] * 4
    outputs = tuple([logits.new_empty(len(logits), dtype=dtype) for dtype in dtypes])
    LIBRARY.call("score", *outputs, [logits], labels, scale, softcap or 0.0)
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
    LIBRARY.call("score_gradient", [out], [logits], labels, log_total, miss, weights.float(), scale, softcap or 0.0)
    return out


def divergence(
    student: Tensor, teacher: Tensor, log_totals: Tensor, weights: Tensor | None, beta: float, *transforms: float | None
) -> Tensors:
    out = student.new_empty(len(student))
    numbers = [each or 0.0 for each in transforms]
    LIBRARY.call("divergence", out, [student], [teacher], log_totals, weights, beta, *numbers)
    return out, student


def shrink(
    wides: Tensors, keeps: Masks, factors: Tensors, scales: tuple[float, ...], is_b: bool, dtype: torch.dtype
) -> Tensors:
    thins = tuple([wide.new_empty(len(wide), factors[0].shape[is_b], dtype=dtype) for wide in wides])
    LIBRARY.call("shrink", thins, wides, keeps, factors, (ctypes.c_float * len(scales))(*scales), len(wides), is_b)
    return thins


def expand(outs: Tensors, addends: Tensors, thins: Tensors, lora_bs: Tensors) -> Tensors:
    LIBRARY.call("expand", outs, addends, thins, lora_bs, len(outs))
    return outs


def expand_sum(out: Tensor, addend: Tensor | None, thins: Tensors, keeps: Masks, lora_as: Tensors) -> Tensor:
    LIBRARY.call("expand_sum", [out], [addend], thins, keeps, lora_as, len(thins))
    return out


def correlate(wides: Tensors, keeps: Masks, thins: Tensors) -> Tensors:
    rank = thins[0].shape[1]
    shapes = [(wide.shape[1], rank) if i % 2 else (rank, wide.shape[1]) for i, wide in enumerate(wides)]
    outs = tuple([thins[0].new_empty(shape, dtype=torch.float32) for shape in shapes])
    LIBRARY.call("correlate", outs, wides, keeps, thins, len(wides))
    return outs


def few_rows(x: Tensor, outs: list[Tensor], layers: Sequence[Any], keeps: list[Tensor | None]) -> None:
    matrices = [each for out, layer, keep in zip(outs, layers, keeps, strict=True) for each in (out, *layer[:4], keep)]
    scales = (ctypes.c_float * len(layers))(*[layer.scale / (1 - layer.dropout) for layer in layers])
    LIBRARY.call("few_rows", contiguous_matrices([x]), contiguous_matrices(matrices), scales, len(layers))


def bernoulli(keep: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    state = generator.get_state()
    LIBRARY.call("bernoulli", keep, keep.numel(), math.ceil(probability * 2**53), state)
    generator.set_state(state)
    return keep
