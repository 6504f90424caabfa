"""Launchers for the CPU kernels in csrc/. Each has the signature of its reference in ops/."""

import math
from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops.operands import Recurrence
from trainboost_kit.contracts.recurrent import Segments
from trainboost_kit.kernels.native import NativeLibrary

LIBRARY = NativeLibrary("trainboost_fused_ops", "cpu_kernels", dtypes=(torch.float32, torch.bfloat16))

Tensors = tuple[Tensor, ...]
Masks = tuple[Tensor | None, ...]

GENERATOR_BYTES = 5056  # the size of the state whose layout csrc/dropout.cpp knows
_ROWS_PER_PARTIAL_SUM = 32


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(*x.shape, dtype=dtype)
    LIBRARY.call("rms_norm_forward", out, x, weight[None], eps, offset)
    return out


def rms_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, need_weight: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x, width = x.new_empty(*x.shape), weight.numel()
    groups = -(-x.numel() // (width * _ROWS_PER_PARTIAL_SUM))
    sums = x.new_zeros(groups, width, dtype=torch.float32) if need_weight else None
    LIBRARY.call("rms_norm_backward", grad_x, sums, grad, x, weight[None], groups, eps, offset)
    return grad_x, None if sums is None else sums.sum(0)


def rope(xs: Tensors, cos: Tensor, sin: Tensor, transposed: bool, dtypes: tuple[torch.dtype, ...]) -> Tensors:
    angles, outs = (cos.flatten(0, 1), sin.flatten(0, 1)), []
    for x, dtype in zip(xs, dtypes, strict=True):
        batch, heads, tokens, width = x.shape
        out = x.new_empty(batch, tokens, heads, width, dtype=dtype)
        LIBRARY.call("rope", out.view(-1, width), x[0, :, 0], x.stride(0), x.stride(2), *angles, tokens, transposed)
        outs.append(out.transpose_(1, 2))
    return tuple(outs)


def gated_forward(gate: Tensor, up: Tensor, linear: float, cubic: float) -> Tensor:
    out = gate.new_empty(gate.shape)
    LIBRARY.call("gated_forward", out, gate, up, linear, cubic)
    return out


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, linear: float, cubic: float) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
    LIBRARY.call("gated_backward", grad_gate, grad_up, grad, gate, up, linear, cubic)
    return grad_gate, grad_up


def lora_gated_forward(bases: Tensors, low_ranks: Tensors, lora_bs: Tensors, linear: float, cubic: float) -> Tensor:
    out = torch.empty_like(bases[0])
    LIBRARY.call("lora_gated_forward", out, bases, low_ranks, lora_bs, linear, cubic)
    return out


def lora_gated_backward(
    grad: Tensor,
    grad_low_rank: Tensor,
    mask: Tensor | None,
    lora_a: Tensor,
    bases: Tensors,
    low_ranks: Tensors,
    lora_bs: Tensors,
    linear: float,
    cubic: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_up, hidden = torch.empty_like(grad), torch.empty_like(grad)
    inputs = grad_low_rank, mask, lora_a, bases, low_ranks, lora_bs
    LIBRARY.call("lora_gated_backward", grad, grad_up, hidden, *inputs, linear, cubic)
    return grad, grad_up, hidden


def score(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> Tensors:
    dtypes = torch.float32, torch.float32, torch.bool, *[torch.float32] * 4
    outputs = tuple([logits.new_empty(len(logits), dtype=dtype) for dtype in dtypes])
    LIBRARY.call("score", *outputs, logits, labels, scale, softcap or 0.0)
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
    LIBRARY.call("score_gradient", out, logits, labels, log_total, miss, weights.float(), scale, softcap or 0.0)
    return out


def divergence(
    student: Tensor, teacher: Tensor, log_totals: Tensor, weights: Tensor | None, beta: float, *transforms: float | None
) -> Tensors:
    out = student.new_empty(len(student))
    numbers = [each or 0.0 for each in transforms]
    LIBRARY.call("divergence", out, student, teacher, log_totals, weights, beta, *numbers)
    return out, student


def lora_a_forward(
    inputs: Tensors, dropout_masks: Masks, factors: Tensors, scales: tuple[float, ...], is_b: bool, dtype: torch.dtype
) -> Tensors:
    rows, rank = inputs[0].shape[0], factors[0].shape[is_b]
    low_ranks = tuple([x.new_empty(rows, rank, dtype=dtype) for x in inputs])
    LIBRARY.call("lora_a_forward", low_ranks, inputs, dropout_masks, factors, scales, len(inputs), is_b)
    return low_ranks


def lora_b_forward(outs: Tensors, addends: Tensors, low_ranks: Tensors, lora_bs: Tensors) -> Tensors:
    LIBRARY.call("lora_b_forward", outs, addends, low_ranks, lora_bs, len(outs))
    return outs


def lora_input_grad(
    out: Tensor, addend: Tensor | None, low_ranks: Tensors, dropout_masks: Masks, lora_as: Tensors
) -> Tensor:
    LIBRARY.call("lora_input_grad", out, addend, low_ranks, dropout_masks, lora_as, len(low_ranks))
    return out


def lora_weight_grad(inputs: Tensors, dropout_masks: Masks, low_ranks: Tensors) -> Tensors:
    rank = low_ranks[0].shape[1]
    shapes = [(x.shape[1], rank) if i % 2 else (rank, x.shape[1]) for i, x in enumerate(inputs)]
    outs = tuple([low_ranks[0].new_empty(*shape, dtype=torch.float32) for shape in shapes])
    LIBRARY.call("lora_weight_grad", outs, inputs, dropout_masks, low_ranks, len(inputs))
    return outs


def gated_norm_forward(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool) -> Tensor:
    out = x.new_empty(x.shape)
    LIBRARY.call("gated_norm_forward", out, x, gate, weight.float(), group, eps, gates_first)
    return out


def gated_norm_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gates_first: bool, need_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    parts, grads = -(-len(x) // _ROWS_PER_PARTIAL_SUM), (x.new_empty(x.shape), gate.new_empty(x.shape))
    sums = x.new_zeros(parts, x.shape[1], dtype=torch.float32) if need_weight else None
    inputs = grad, x, gate, weight.float(), parts, group, eps, gates_first
    LIBRARY.call("gated_norm_backward", *grads, sums, *inputs)
    return *grads, None if sums is None else sums.sum(0)


def convolution_forward(x: Tensor, filters: Tensor, segments: Segments, has_silu: bool) -> Tensor:
    taps = segments.taps(len(filters) - 1, x.device)
    out = x.new_empty(len(taps), x.shape[1])
    LIBRARY.call("convolution_forward", out, x, filters, taps, taps.shape[1], has_silu)
    return out


def convolution_backward(
    grad: Tensor, x: Tensor, filters: Tensor, segments: Segments, has_silu: bool, need_filters: bool
) -> tuple[Tensor, Tensor | None]:
    taps, grad_x = segments.taps(len(filters) - 1, x.device), filters.new_zeros(x.shape)
    grad_filters = torch.zeros_like(filters) if need_filters else None
    LIBRARY.call("convolution_backward", grad_x, grad_filters, grad, x, filters, taps, taps.shape[1], has_silu)
    return grad_x.to(x.dtype), grad_filters


def _scan_arguments(recurrence: Recurrence) -> tuple[Any, ...]:
    query, key, value, g, beta, initial, segments, is_delta = recurrence
    trees, vectors = segments.trees(g.device), [each.flatten(1) for each in (query, key, value)]
    sizes = len(trees) - 1, segments.initial, value.shape[1], key.shape[1], is_delta
    return vectors, g, beta, initial, segments.chunks(g.device), trees, *sizes


def scan_forward(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    _, key, value, g, _, _, segments, _ = recurrence
    out, ends = value.new_empty(value.shape), g.new_empty(len(segments.ends), g.shape[1], key.shape[2], value.shape[2])
    LIBRARY.call("scan_forward", out.flatten(1), ends, *_scan_arguments(recurrence))
    return out, ends


def scan_backward(recurrence: Recurrence, grad: Tensor, grad_ends: Tensor) -> Tensors:
    query, key, value, g, _, _, segments, _ = recurrence
    (tokens, key_heads, width), grad_value, numbers = key.shape, value.new_empty(value.shape), g.new_empty(2, *g.shape)
    by_head = g.new_empty(2, tokens, key_heads, g.shape[1] // key_heads, width)
    grad_states = torch.cat((grad_ends.new_zeros(segments.initial, *grad_ends.shape[1:]), grad_ends))
    matrices = [each.flatten(1) for each in (*by_head, grad_value, grad)]
    LIBRARY.call(
        "scan_backward", matrices, *numbers, grad_states, torch.empty_like(grad_ends), *_scan_arguments(recurrence)
    )
    grad_query, grad_key = by_head.sum(3) if by_head.shape[3] > 1 else by_head[:, :, :, 0]
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value, *numbers, grad_states[: segments.initial]


def bernoulli(mask: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    state = generator.get_state()
    LIBRARY.call("bernoulli", mask, mask.numel(), math.ceil(probability * 2**53), state)
    generator.set_state(state)
    return mask
