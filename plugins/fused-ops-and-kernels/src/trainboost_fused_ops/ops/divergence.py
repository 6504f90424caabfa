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
from torch.autograd.function import once_differentiable

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import scores
from trainboost_fused_ops.ops.sweep import boost_for, sweep
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul, product_dtype, require_floats, widen, without_autocast


class Head(NamedTuple):
    """`hidden` is `[rows, width]`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None


@torch.compiler.disable
def linear_divergence(student: Head, teacher: Head, beta: float) -> tuple[Tensor, Tensor]:
    """Each row's divergence, and the student's entropy. Only the first has a gradient, and only for the student."""
    require_floats(student=student.hidden, teacher=teacher.hidden)
    if len(student.hidden) != len(teacher.hidden) or len(student.weight) != len(teacher.weight) or not 0 <= beta <= 1:
        raise ValueError("The student and the teacher need the same rows and vocabulary, and a beta from 0 to 1.")
    dtypes = product_dtype(student.hidden), product_dtype(teacher.hidden)
    transforms = *scores.checked_transform(*student[3:]), *scores.checked_transform(*teacher[3:])
    options = _Options(float(beta), transforms, *dtypes, torch.is_grad_enabled())
    return _LinearDivergence.apply(*student[:3], *teacher[:3], options)


def _divergence(
    student: Tensor, teacher: Tensor, log_totals: Tensor, weights: Tensor | None, beta: float, *transforms: Any
) -> tuple[Tensor, ...]:
    z = scores.transform(student, *transforms[:2])
    log_s, log_t = z - log_totals[:, :1], scores.transform(teacher, *transforms[2:]) - log_totals[:, 1:]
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
        slope = scores.transform_slope(z, *transforms[:2])
        student.copy_((pulls - s * pulls.sum(-1, keepdim=True)) * weights[:, None] * slope)
    return terms.sum(-1), student


# Takes contiguous logits of at least float32. With `weights`, the student's become each row's weighted gradient.
DIVERGENCE = Kernel(
    _divergence,
    rows=dict.fromkeys(range(4), 0),
    triton="trainboost_fused_ops.kernels.divergence:divergence",
    native=(native.LIBRARY, native.divergence),
)


class _Options(NamedTuple):
    beta: float
    transforms: tuple[Any, ...]
    dtype: torch.dtype
    teacher_dtype: torch.dtype
    is_tracked: bool


def _wide_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Never rounded to 16 bits, which would swamp a small divergence."""
    if x.is_cuda and x.dtype.itemsize == 2:
        logits = torch.mm(x, weight.t(), out_dtype=torch.float32)
    else:
        logits = matmul(widen(x), weight.t())
    return logits if bias is None else logits.add_(bias)


@without_autocast
def _sweep(
    hidden: Tensor, tensors: tuple[Any, ...], options: _Options, takes: tuple[bool, bool], upstream: Tensor | None
) -> tuple[Tensor, ...]:
    """The divergence and the entropy, then the student's gradients under `upstream` (by default, ones)."""
    weight, bias, teacher_hidden, teacher_weight, teacher_bias = tensors
    weight, teacher_weight = weight.to(options.dtype), teacher_weight.to(options.teacher_dtype)
    results = hidden.new_empty(2, len(hidden), dtype=torch.promote_types(options.dtype, torch.float32))
    boost, transforms = boost_for(options.dtype) if upstream is None else 1.0, options.transforms

    def visit(x: Tensor, rows: Tensor) -> Tensor:
        student = _wide_logits(x, weight, bias)
        teacher = _wide_logits(teacher_hidden[rows].to(teacher_weight.dtype), teacher_weight, teacher_bias)
        teacher, any_labels = teacher.to(student.dtype), torch.zeros_like(rows)
        _, entropy, *_, log_total, _ = scores.SCORE(student, any_labels, *transforms[:2])
        log_totals = torch.stack((log_total, scores.SCORE(teacher, any_labels, *transforms[2:])[-2]), 1)
        weights = torch.full_like(entropy, boost) if upstream is None else upstream[rows]
        found, grad = DIVERGENCE(
            student, teacher, log_totals, weights if any(takes) else None, options.beta, *transforms
        )
        results.index_copy_(1, rows, torch.stack((found, entropy)))
        return grad.to(x.dtype) if any(takes) else grad

    every_row = torch.arange(len(hidden), device=hidden.device)
    gradients = sweep(visit, every_row, hidden, weight, bias, takes, boost, 2 * results.itemsize)
    return results[0].clone(), results[1].clone(), *gradients


class _LinearDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        *tensors, options = others
        need_hidden, need_weight = ctx.needs_input_grad[0], any(ctx.needs_input_grad[1:3])
        # Without the loss scale, a float16 sum over many rows could overflow.
        takes = options.is_tracked and need_hidden, options.is_tracked and need_weight and boost_for(options.dtype) == 1
        divergence, entropy, *gradients = _sweep(hidden, tuple(tensors), options, takes, None)
        ctx.options = options
        ctx.mark_non_differentiable(entropy)
        ctx.save_for_backward(*gradients, hidden, *tensors)
        return divergence, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias, hidden, *tensors = ctx.saved_tensors
        need_hidden, need_weight, need_bias = ctx.needs_input_grad[:3]
        if grad_weight.numel() and grad.stride() == (0,) and len(grad):  # the gradient of a sum
            grad_weight, grad_bias = grad_weight * grad[0], grad_bias * grad[0]
        elif need_weight or need_bias:
            *_, grad_weight, grad_bias = _sweep(hidden, tuple(tensors), ctx.options, (False, True), grad)
        return (
            grad_hidden * grad[:, None] if need_hidden else None,
            grad_weight if need_weight else None,
            grad_bias if need_bias else None,
            *[None] * 4,
        )
