"""Label scores and their gradient. Scoring reads each row once, with a running maximum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit

_BLOCK = 4096
_WARPS = 8


@triton.jit
def transform(logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    z = logits.to(tl.float32) * scale
    if softcap is not None:
        # tanh, which plain Triton lacks. Near zero the exponential form cancels, so the series takes over.
        t = z / softcap
        square = t * t
        series = t + t * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        z = softcap * tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * t) - 1)
    return z


@jit()
def _score_kernel(
    log_probs: tl.tensor,
    entropy: tl.tensor,
    is_top1: tl.tensor,
    mean_logits: tl.tensor,
    log_sum_sq_probs: tl.tensor,
    log_total: tl.tensor,
    miss: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    labels: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int32)
    if label >= 0:
        target = transform(tl.load(logits + row * stride + label), scale, softcap)
        peak = tl.maximum(target, -1e30)
        # Sums of e^(z - peak), of its product with z - peak, and of its square, without the label's own term.
        rest = tl.zeros((BLOCK,), tl.float32)
        moment = tl.zeros((BLOCK,), tl.float32)
        squares = tl.zeros((BLOCK,), tl.float32)
        z_sum = tl.zeros((BLOCK,), tl.float32)
        earlier_peak = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, vocab, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = transform(tl.load(logits + row * stride + column, column < vocab, other=0), scale, softcap)
            z_sum += z
            z = tl.where((column < vocab) & (column != label), z, float("-inf"))
            earlier_peak = tl.where(column < label, tl.maximum(earlier_peak, z), earlier_peak)
            higher = tl.maximum(peak, tl.max(z))
            rescale = tl.exp(peak - higher)
            mass = tl.exp(z - higher)
            moment = (moment + rest * (peak - higher)) * rescale + mass * tl.maximum(z - higher, -1e30)
            rest = rest * rescale + mass
            squares = squares * (rescale * rescale) + mass * mass
            peak = higher
        gap = target - peak
        own, others = tl.exp(gap), tl.sum(rest)
        total = own + others
        tl.store(log_probs + row, gap - tl.log(total))
        tl.store(entropy + row, tl.log(total) - (tl.sum(moment) + own * tl.maximum(gap, -1e30)) / total)
        # As argmax does, give a tie to the earlier token.
        tl.store(is_top1 + row, (target == peak) & (tl.max(earlier_peak) < target))
        tl.store(mean_logits + row, tl.sum(z_sum) / vocab)
        tl.store(log_sum_sq_probs + row, tl.log(tl.sum(squares) + own * own) - 2 * tl.log(total))
        tl.store(log_total + row, peak + tl.log(total))
        tl.store(miss + row, others / total)


@jit()
def _gradient_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    labels: tl.tensor,
    log_total: tl.tensor,
    miss: tl.tensor,
    weights: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row).to(tl.int32)
    z = transform(tl.load(logits + row * stride + column, (column < vocab) & (label >= 0), other=0), scale, softcap)
    grad = tl.where(column == label, tl.load(miss + row), -tl.exp(z - tl.load(log_total + row)))
    grad *= tl.load(weights + row) * scale
    if softcap is not None:
        grad *= 1 - (z / softcap) * (z / softcap)
    tl.store(out + row * vocab + column, tl.where(label >= 0, grad, 0), column < vocab)


def score(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, ...]:
    rows, vocab = logits.shape
    dtypes = torch.float32, torch.float32, torch.bool, *[torch.float32] * 4
    outputs = tuple(logits.new_zeros(rows, dtype=dtype) for dtype in dtypes)
    inputs = logits, logits.stride(0), labels
    _score_kernel[(rows,)](*outputs, *inputs, vocab, scale, softcap, BLOCK=_BLOCK, num_warps=_WARPS)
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
    rows, vocab = logits.shape
    inputs = logits, logits.stride(0), labels, log_total, miss, weights
    grid = rows, cdiv(vocab, _BLOCK)
    _gradient_kernel[grid](out, *inputs, vocab, scale, softcap, BLOCK=_BLOCK, num_warps=_WARPS)
    return out
