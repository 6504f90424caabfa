"""The LM head and its scores in one sweep over the labelled rows, a chunk of logits at a time.

With G = d log_prob / d logits for a chunk (see scores.py), and u the gradient that arrives for each row:

    d hidden = u (G W)        d W = (u G)^T hidden        d bias = sum over rows of u G

G W doesn't depend on u, so the forward sweep takes it while the chunk is at hand, and backward only scales it: a
frozen head costs two matrix products. For a trainable head the sweep also takes G^T hidden, which serves whenever u
is the same on every row, as it is for a mean loss. Otherwise backward sweeps again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops.ops import scores
from trainboost_fused_ops.ops.sweep import (
    Head,
    HeadGradients,
    Wanted,
    gradient_scale,
    new_gradients,
    sweep,
    wanted_in_forward,
)
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import as_rows, from_rows, matmul, product_dtype, require_floats, upload


class LabelScores(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    is_top1: Tensor


class RowScores(NamedTuple):
    """`LabelScores`, and two that have no gradient. See scores.py."""

    log_probs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor


class Targets(NamedTuple):
    labels: Tensor
    ignore_index: int
    labelled: Tensor | None = None
    """What `scores.labelled_rows` found. With it, the head doesn't wait for the device."""
    support: Tensor | None = None
    """`[..., count]` tokens, padded with -1. `log_probs` is normalised over them and the label alone."""

    def rows(self, vocab: int) -> Tensor:
        """The flat indices that have a label, on the labels' device."""
        rows = scores.labelled_rows(self.labels, vocab, self.ignore_index) if self.labelled is None else self.labelled
        return upload(rows, self.labels.device) if rows.is_cpu else rows.to(self.labels.device)


_SUPPORT_BYTES = 16  # bytes for each logit under a support, with its transformed copies and the mask


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> LabelScores:
    """Score `labels [...]` under `linear(hidden [..., width], weight, bias)`, without holding all the logits.

    Gives each label's log-probability, the entropy, and whether the label is the likeliest token; all zero where
    the label is `ignore_index`. The first two are float32 and differentiable.
    """
    found = score_rows(hidden, Head(weight, bias, logit_scale, softcap), Targets(labels, ignore_index))
    return LabelScores(found.log_probs, found.entropy, found.is_top1)


def score_rows(
    hidden: Tensor, head: Head, targets: Targets, *, in_float32: bool = False, is_mean_loss: bool = True
) -> RowScores:
    """`linear_log_probs`, with all that trainers ask for.

    Args:
        in_float32: Multiply in float32, whatever the tensors and autocast say.
        is_mean_loss: Whether every row will likely get the same gradient. It affects only the speed.
    """
    require_floats(hidden=hidden, weight=head.weight)
    if targets.labels.shape != hidden.shape[:-1] or targets.labels.device != hidden.device:
        raise ValueError(f"labels must have shape {tuple(hidden.shape[:-1])} and lie on {hidden.device}.")
    head = head.checked()
    dtype = torch.promote_types(head.weight.dtype, torch.float32) if in_float32 else product_dtype(head.weight)
    wanted = wanted_in_forward(hidden, head, dtype)
    results = _linear_log_probs(hidden, head, targets, dtype, Wanted(wanted.hidden, wanted.weight and is_mean_loss))
    return RowScores(*(result.view(targets.labels.shape) for result in results))


def _sweep(
    hidden: Tensor,
    head: Head,
    targets: Targets,
    dtype: torch.dtype,
    wanted: Wanted,
    grad_log_probs: Tensor | None = None,
    grad_entropy: Tensor | None = None,
) -> tuple[tuple[Tensor, ...], HeadGradients]:
    """The fields of `RowScores`, and the gradients. With no `grad_log_probs`, those are for a gradient of ones."""
    head, totals = head.for_products_in(dtype), _new_scores(hidden, dtype)
    (weight, bias, scale, softcap), labels = head, targets.labels.reshape(-1).long()
    grad_scale = gradient_scale(dtype) if grad_log_probs is None else 1.0

    def visit(x: Tensor, rows: Tensor) -> Tensor:
        packed, tokens = head.packed(dtype), labels[rows]
        logits = packed.matmul_t(x, bias) if packed else matmul(x, weight.t(), bias)
        log_probs, entropy, *others, log_total, miss = scores.SCORE(logits, tokens, scale, softcap)
        from_entropy, slope, transform = None, None, (scale, softcap)
        if grad_entropy is not None:
            from_entropy = _entropy_gradient(logits, entropy, scale, softcap) * grad_entropy[rows, None]
        if targets.support is not None:
            logits, slope = _restricted(logits, as_rows(targets.support)[rows], tokens, scale, softcap)
            transform = 1.0, None
            log_probs, *_, log_total, miss = scores.SCORE(logits, tokens, *transform)
        for total, part in zip(totals, (log_probs, entropy, *others), strict=True):
            total.index_copy_(0, rows, part)
        if not any(wanted):
            return logits
        row_weights = torch.full_like(miss, grad_scale) if grad_log_probs is None else grad_log_probs[rows]
        grad = scores.SCORE_GRADIENT(logits, logits, tokens, log_total, miss, row_weights, *transform)
        if slope is not None:
            grad = grad.mul_(slope).to(dtype)
        return grad if from_entropy is None else grad.add_(from_entropy)

    bytes_per_logit = dtype.itemsize if targets.support is None else _SUPPORT_BYTES
    return totals, sweep(visit, targets.rows(len(weight)), hidden, head, dtype, wanted, grad_scale, bytes_per_logit)


def _restricted(
    logits: Tensor, support: Tensor, labels: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor | float]:
    """The transformed logits, with minus infinity outside the support, and the transform's slope."""
    z, labels = scores.transform(logits, scale, softcap), labels[:, None]
    slope = scores.transform_slope(z, scale, softcap)
    inside = torch.cat((support.where((support >= 0) & (support < z.shape[1]), labels), labels), 1)
    return z.masked_fill_(torch.ones_like(z, dtype=torch.bool).scatter_(1, inside, False), -torch.inf), slope


def _new_scores(hidden: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    rows, wide = hidden.shape[:-1].numel(), torch.promote_types(dtype, torch.float32)
    return tuple(hidden.new_zeros(rows, dtype=each) for each in (wide, wide, torch.bool, wide, wide))


def _is_uniform(values: Tensor) -> bool:
    return len(values) > 0 and bool((values == values[0]).all())


def _entropy_gradient(logits: Tensor, entropy: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = scores.transform(logits, scale, softcap)
    log_p = z.log_softmax(-1)
    return -log_p.exp() * (log_p + entropy[:, None]) * scores.transform_slope(z, scale, softcap)


@Op
def _linear_log_probs(
    hidden: Tensor, head: Head, targets: Targets, dtype: torch.dtype, wanted: Wanted
) -> tuple[tuple[Tensor, ...], HeadGradients]:
    return _sweep(hidden, head, targets, dtype, wanted)


@_linear_log_probs.register_fake
def _(hidden: Tensor, head: Head, dtype: torch.dtype, wanted: Wanted) -> tuple[tuple[Tensor, ...], HeadGradients]:
    return _new_scores(hidden, dtype), new_gradients(hidden, head, dtype, wanted)


@_linear_log_probs.register_backward
def _(
    grad_log_probs: Tensor | None,
    grad_entropy: Any,
    hidden: Tensor,
    head: Head,
    targets: Targets,
    dtype: torch.dtype,
    saved: HeadGradients,
    needs_hidden: bool,
    needs_head: Head,
) -> Gradients:
    grad = torch.zeros_like(grad_entropy) if grad_log_probs is None else grad_log_probs
    needs_weight, factor = bool(needs_head.weight or needs_head.bias), grad.new_ones(())
    if needs_weight:
        targets = targets._replace(labelled=targets.rows(len(head.weight)))
    if grad_entropy is not None and grad_entropy.any():
        _, found = _sweep(hidden, head, targets, dtype, Wanted(needs_hidden, needs_weight), grad, grad_entropy)
        grad_hidden = found.hidden
    else:
        # An unlabelled row's gradient may be anything, even NaN: its score was a constant.
        has_label = targets.labels.reshape(-1) != targets.ignore_index
        found, grad_hidden = saved, saved.hidden * grad.where(has_label, 0)[:, None] if needs_hidden else None
        if saved.weight is not None and _is_uniform(labelled_grad := grad[targets.labelled]):
            factor = labelled_grad[0]
        elif needs_weight:
            _, found = _sweep(hidden, head, targets, dtype, Wanted(hidden=False, weight=True), grad)
    grad_weight, grad_bias = (
        None if each is None else torch.mul(each, factor, out=torch.empty_like(each, dtype=head.weight.dtype))
        for each in (found.weight, found.bias)
    )
    grad_hidden = from_rows(grad_hidden.to(hidden.dtype), hidden) if needs_hidden else None
    return {"hidden": grad_hidden, "head": {"weight": grad_weight, "bias": grad_bias}}
