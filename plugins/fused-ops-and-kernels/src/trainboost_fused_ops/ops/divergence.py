"""A student's divergence from a teacher, from their hidden states, a chunk of logits at a time.

With s and t their probabilities, and the mixture m = (1 - beta) s + beta t:

    beta        divergence                                  pull
    0           KL(t | s)                                   s - t
    1           KL(s | t)                                   s log(s / t)
    between     beta KL(t | m) + (1 - beta) KL(s | m)       (1 - beta) s log(s / m)

    d divergence / d z = pull - s sum(pull)

z is the student's transformed logits (see scores.py). As in head.py, the forward sweep takes the gradients too.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import scores
from trainboost_fused_ops.ops.sweep import (
    Head,
    HeadGradients,
    Wanted,
    gradient_scale,
    sweep,
    wanted_in_forward,
    wide_product,
)
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, is_emulated, matmul, product_dtype, require_floats, widen


@torch.compiler.disable
def linear_divergence(
    hidden: Tensor, head: Head, teacher_hidden: Tensor, teacher_head: Head, beta: float
) -> tuple[Tensor, Tensor]:
    """From `[rows, width]` hidden states, each row's divergence, and the student's entropy.

    Only the divergence has a gradient, and only for the student.
    """
    require_floats(student=hidden, teacher=teacher_hidden)
    if len(hidden) != len(teacher_hidden) or len(head.weight) != len(teacher_head.weight) or not 0 <= beta <= 1:
        raise ValueError("The student and the teacher need the same rows and vocabulary, and a beta from 0 to 1.")
    teacher = _Teacher(teacher_hidden, teacher_head.checked(), product_dtype(teacher_hidden))
    wanted = wanted_in_forward(hidden, head, dtype := product_dtype(hidden))
    return _linear_divergence(hidden, head.checked(), teacher, float(beta), dtype, wanted)


def _divergence(
    student: Tensor,
    teacher: Tensor,
    log_totals: Tensor,
    weights: Tensor | None,
    beta: float,
    scale: float,
    softcap: float | None,
    *teacher_transform: Any,
) -> tuple[Tensor, ...]:
    z = scores.transform(student, scale, softcap)
    log_s, log_t = z - log_totals[:, :1], scores.transform(teacher, *teacher_transform) - log_totals[:, 1:]
    s, t = log_s.exp(), log_t.exp()
    if beta == 0:
        terms, pulls = t * (log_t - log_s), s - t
    elif beta == 1:
        terms = pulls = s * (log_s - log_t)
    else:
        log_m = torch.logaddexp(log_s + math.log1p(-beta), log_t + math.log(beta))
        pulls = (1 - beta) * s * (log_s - log_m)
        terms = pulls + beta * t * (log_t - log_m)
    if weights is not None:
        slope = scores.transform_slope(z, scale, softcap)
        student.copy_((pulls - s * pulls.sum(-1, keepdim=True)) * weights[:, None] * slope)
    return terms.sum(-1), student


# Takes contiguous logits of at least float32. With `weights`, the student's become each row's weighted gradient.
DIVERGENCE = Kernel(
    _divergence,
    Triton("trainboost_fused_ops.kernels.divergence:divergence"),
    Native(native.LIBRARY, native.divergence),
    rows=dict.fromkeys(range(4), 0),
)


class _Teacher(NamedTuple):
    hidden: Tensor
    head: Head
    dtype: torch.dtype


def _wide_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Never rounded to 16 bits, which would swamp a small divergence."""
    if x.is_cuda and x.dtype.itemsize == 2:
        logits = torch.mm(x, weight.t(), out_dtype=torch.float32)
    elif packed := Head(weight).packed(x.dtype):
        logits = packed.matmul_t(x, None, x.new_empty(len(x), len(weight), dtype=torch.float32))
    elif is_emulated(x.dtype, x.device) and type(weight) in PLAIN_TENSORS:
        logits = wide_product(x, weight.t())
    else:
        logits = matmul(widen(x), weight.t())
    return logits if bias is None else logits.add_(bias)


def _sweep(
    hidden: Tensor, head: Head, teacher: _Teacher, beta: float, dtype: torch.dtype, wanted: Wanted, grad: Tensor | None
) -> tuple[tuple[Tensor, Tensor], HeadGradients]:
    """The divergence and the entropy, and the student's gradients. With no `grad`, those are for a gradient of ones."""
    head, teacher_weight = head.for_products_in(dtype), teacher.head.for_products_in(teacher.dtype).weight
    transform, teacher_transform = (head.scale, head.softcap), (teacher.head.scale, teacher.head.softcap)
    results = hidden.new_empty(2, len(hidden), dtype=torch.promote_types(dtype, torch.float32))
    grad_scale = gradient_scale(dtype) if grad is None else 1.0

    def visit(x: Tensor, rows: Tensor) -> Tensor:
        logits, any_labels = _wide_logits(x, head.weight, head.bias), torch.zeros_like(rows)
        targets = _wide_logits(teacher.hidden[rows].to(teacher.dtype), teacher_weight, teacher.head.bias)
        targets = targets.to(logits.dtype)
        _, entropy, *_, log_total, _ = scores.SCORE(logits, any_labels, *transform)
        *_, teacher_log_total, _ = scores.SCORE(targets, any_labels, *teacher_transform)
        weights = torch.full_like(entropy, grad_scale) if grad is None else grad[rows]
        inputs = logits, targets, torch.stack((log_total, teacher_log_total), 1), weights if any(wanted) else None
        divergence, grad_logits = DIVERGENCE(*inputs, beta, *transform, *teacher_transform)
        results.index_copy_(1, rows, torch.stack((divergence, entropy)))
        return grad_logits.to(x.dtype) if any(wanted) else grad_logits

    every_row = torch.arange(len(hidden), device=hidden.device)
    gradients = sweep(visit, every_row, hidden, head, dtype, wanted, grad_scale, 2 * results.itemsize)
    return (results[0].clone(), results[1].clone()), gradients


@Op
def _linear_divergence(
    hidden: Tensor, head: Head, teacher: _Teacher, beta: float, dtype: torch.dtype, wanted: Wanted
) -> tuple[tuple[Tensor, Tensor], HeadGradients]:
    return _sweep(hidden, head, teacher, beta, dtype, wanted, None)


@_linear_divergence.register_backward
def _(
    grad: Tensor,
    hidden: Tensor,
    head: Head,
    teacher: _Teacher,
    beta: float,
    dtype: torch.dtype,
    saved: HeadGradients,
    needs_head: Head,
) -> Gradients:
    grad_weight = grad_bias = None
    if saved.weight is not None and grad.stride() == (0,) and len(grad):  # the gradient of a sum
        grad_weight, grad_bias = saved.weight * grad[0], None if saved.bias is None else saved.bias * grad[0]
    elif needs_head.weight or needs_head.bias:
        _, (_, grad_weight, grad_bias) = _sweep(hidden, head, teacher, beta, dtype, Wanted(False, True), grad)
    grad_hidden = None if saved.hidden is None else saved.hidden * grad[:, None]
    return {"hidden": grad_hidden, "head": {"weight": grad_weight, "bias": grad_bias}}
