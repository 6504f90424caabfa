"""A student's divergence from a teacher. A program sums one row, and reads it again to write the gradient."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trainboost_fused_ops.kernels.scores import transform
from trainboost_kit.kernels.launching import jit

_BLOCK = 2048
_WARPS = 8


@triton.jit
def _terms(log_s, log_t, beta, student_share, teacher_share, KIND: tl.constexpr):
    """Each token's term, its pull, and the student's probability."""
    s, t, gap = tl.exp(log_s), tl.exp(log_t), log_s - log_t
    if KIND == "forward":
        term, pull = -t * gap, s - t
    elif KIND == "reverse":
        term, pull = s * gap, s * gap
    else:
        lead = gap + (student_share - teacher_share)
        over_mixture = tl.minimum(lead, 0) - student_share - tl.log(1 + tl.exp(-tl.abs(lead)))
        pull = (1 - beta) * s * over_mixture
        term = pull + beta * t * (over_mixture - gap)
    return term, pull, s


@jit()
def _divergence_kernel(
    out, student, teacher, log_totals, weights, vocab, beta, student_share, teacher_share,
    scale, softcap, teacher_scale, teacher_softcap, KIND: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    student += row * vocab
    teacher += row * vocab
    student_total, teacher_total = tl.load(log_totals + 2 * row), tl.load(log_totals + 2 * row + 1)
    terms, pulls = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = transform(tl.load(student + column, column < vocab, other=0), scale, softcap)
        other = transform(tl.load(teacher + column, column < vocab, other=0), teacher_scale, teacher_softcap)
        term, pull, _ = _terms(z - student_total, other - teacher_total, beta, student_share, teacher_share, KIND)
        terms += tl.where(column < vocab, term, 0)
        pulls += tl.where(column < vocab, pull, 0)
    tl.store(out + row, tl.sum(terms))
    if weights is not None:
        mean, factor = tl.sum(pulls), tl.load(weights + row) * scale
        for start in range(0, vocab, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = transform(tl.load(student + column, column < vocab, other=0), scale, softcap)
            other = transform(tl.load(teacher + column, column < vocab, other=0), teacher_scale, teacher_softcap)
            _, pull, s = _terms(z - student_total, other - teacher_total, beta, student_share, teacher_share, KIND)
            grad = factor * (pull - s * mean)
            if softcap is not None:
                grad *= 1 - (z / softcap) * (z / softcap)
            tl.store(student + column, grad, column < vocab)


def divergence(
    student: Tensor, teacher: Tensor, log_totals: Tensor, weights: Tensor | None, beta: float, *transforms: float | None
) -> tuple[Tensor, ...]:
    rows, vocab = student.shape
    out, kind = student.new_empty(rows), {0.0: "forward", 1.0: "reverse"}.get(beta, "mixture")
    shares = (math.log1p(-beta), math.log(beta)) if kind == "mixture" else (0.0, 0.0)
    inputs = student, teacher, log_totals, weights, vocab, beta, *shares, *transforms
    _divergence_kernel[(rows,)](out, *inputs, KIND=kind, BLOCK=_BLOCK, num_warps=_WARPS)
    return out, student
