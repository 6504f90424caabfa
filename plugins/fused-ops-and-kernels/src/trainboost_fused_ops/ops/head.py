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
from trainboost_fused_ops.ops.sweep import boost_for, new_gradients, sweep
from trainboost_kit.kernels.ops import as_rows, custom_op, from_rows, matmul, product_dtype, require_floats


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


_SCORES = len(RowScores._fields)
_SUPPORT_BYTES = 16  # for each logit, with its transformed copies and the mask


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
    return LabelScores(*score_rows(hidden, weight, labels, bias, None, ignore_index, logit_scale, softcap)[:3])


def score_rows(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    labelled: Tensor | None,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    *,
    support: Tensor | None = None,
    in_float32: bool = False,
    is_mean_loss: bool = True,
) -> RowScores:
    """`linear_log_probs`, with all that trainers ask for.

    Args:
        labelled: What `scores.labelled_rows` found. With it, this doesn't wait for the device.
        support: `[..., count]` tokens, padded with -1. `log_probs` is normalised over them and the label alone.
        in_float32: Multiply in float32, whatever the tensors and autocast say.
        is_mean_loss: Whether every row will likely get the same gradient. It affects only the speed.
    """
    require_floats(hidden=hidden, weight=weight)
    if labels.shape != hidden.shape[:-1] or labels.device != hidden.device:
        raise ValueError(f"labels must have shape {tuple(hidden.shape[:-1])} and lie on {hidden.device}.")
    dtype = torch.promote_types(weight.dtype, torch.float32) if in_float32 else product_dtype(weight)
    tracking, trainable = torch.is_grad_enabled(), weight.requires_grad or (bias is not None and bias.requires_grad)
    # Without the loss scale, a float16 sum over many rows could overflow.
    takes = tracking and hidden.requires_grad, tracking and trainable and is_mean_loss and dtype != torch.float16
    options = ignore_index, *scores.checked_transform(logit_scale, softcap), dtype
    results = _linear_log_probs(hidden, weight, bias, labels, labelled, support, *options, *takes)
    return RowScores(*(result.view(labels.shape) for result in results[:_SCORES]))


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    support: Tensor | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    take_hidden: bool,
    take_weight: bool,
    upstream: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, ...]:
    """The scores, then the gradients for hidden, weight and bias under `upstream` (by default, ones)."""
    totals, weight, boost = _new_scores(hidden, dtype), weight.to(dtype), boost_for(dtype) if upstream is None else 1.0
    labelled, labels = _found(labelled, labels, len(weight), ignore_index), labels.reshape(-1).long()

    def visit(x: Tensor, rows: Tensor) -> Tensor:
        logits, targets = matmul(x, weight.t(), bias), labels[rows]
        *found, log_total, miss = scores.SCORE(logits, targets, scale, softcap)
        extra, slope, transform = None, None, (scale, softcap)
        if upstream is not None and upstream[1] is not None:
            extra = _entropy_gradient(logits, found[1], scale, softcap) * upstream[1][rows, None]
        if support is not None:
            logits, slope = _restricted(logits, as_rows(support)[rows], targets, scale, softcap)
            transform = 1.0, None
            found[0], *_, log_total, miss = scores.SCORE(logits, targets, *transform)
        for total, part in zip(totals, found, strict=True):
            total.index_copy_(0, rows, part)
        if not (take_hidden or take_weight):
            return logits
        row_weights = torch.full_like(miss, boost) if upstream is None else upstream[0][rows]
        grad = scores.SCORE_GRADIENT(logits, logits, targets, log_total, miss, row_weights, *transform)
        if slope is not None:
            grad = grad.mul_(slope).to(dtype)
        return grad if extra is None else grad.add_(extra)

    bytes_per_logit = dtype.itemsize if support is None else _SUPPORT_BYTES
    return *totals, *sweep(visit, labelled, hidden, weight, bias, (take_hidden, take_weight), boost, bytes_per_logit)


def _restricted(
    logits: Tensor, support: Tensor, labels: Tensor, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor | float]:
    """The transformed logits, with minus infinity outside the support, and the transform's slope."""
    z, labels = scores.transform(logits, scale, softcap), labels[:, None]
    slope = scores.transform_slope(z, scale, softcap)
    inside = torch.cat((support.where((support >= 0) & (support < z.shape[1]), labels), labels), 1)
    return z.masked_fill_(torch.ones_like(z, dtype=torch.bool).scatter_(1, inside, False), -torch.inf), slope


def _found(labelled: Tensor | None, labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    rows = scores.labelled_rows(labels, vocab, ignore_index) if labelled is None else labelled
    return rows.to(labels.device, non_blocking=True)


def _new_scores(hidden: Tensor, dtype: torch.dtype) -> RowScores:
    rows, wide = hidden.shape[:-1].numel(), torch.promote_types(dtype, torch.float32)
    return RowScores(*(hidden.new_zeros(rows, dtype=each) for each in (wide, wide, torch.bool, wide, wide)))


def _is_uniform(values: Tensor) -> bool:
    return len(values) > 0 and bool((values == values[0]).all())


def _entropy_gradient(logits: Tensor, entropy: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = scores.transform(logits, scale, softcap)
    log_p = z.log_softmax(-1)
    return -log_p.exp() * (log_p + entropy[:, None]) * scores.transform_slope(z, scale, softcap)


@custom_op
def _linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    support: Tensor | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    take_hidden: bool,
    take_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    problem = hidden, weight, bias, labels, labelled, support, ignore_index, scale, softcap, dtype
    return _sweep(*problem, take_hidden, take_weight)  # type: ignore[return-value]


@_linear_log_probs.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    return *_new_scores(hidden, others[-3]), *new_gradients(hidden, weight, bias, *others[-3:])


@custom_op
def _linear_log_probs_backward(
    grad: Tensor,
    grad_entropy: Tensor | None,
    unit_hidden: Tensor,
    unit_weight: Tensor,
    unit_bias: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    labelled: Tensor | None,
    support: Tensor | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    dtype: torch.dtype,
    need_hidden: bool,
    need_weight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if need_weight:
        labelled = _found(labelled, labels, len(weight), ignore_index)
    problem = hidden, weight, bias, labels, labelled, support, ignore_index, scale, softcap, dtype
    has_label = labels.reshape(-1) != ignore_index
    if grad_entropy is not None and not grad_entropy.any():
        grad_entropy = None
    # An unlabelled row's gradient may be anything, even NaN: its score was a constant.
    grad_hidden = unit_hidden * grad.where(has_label, 0)[:, None] if need_hidden else unit_hidden.clone()
    grad_weight, grad_bias, factor = grad.new_empty(0), grad.new_empty(0), grad.new_ones(())
    if grad_entropy is not None:
        *_, grad_hidden, grad_weight, grad_bias = _sweep(*problem, need_hidden, need_weight, (grad, grad_entropy))
    elif need_weight and unit_weight.numel() and _is_uniform(arrived := grad[labelled]):
        grad_weight, grad_bias, factor = unit_weight, unit_bias, arrived[0]
    elif need_weight:
        *_, grad_weight, grad_bias = _sweep(*problem, False, True, (grad, None))
    return (
        grad_hidden.to(hidden.dtype),
        torch.mul(grad_weight, factor, out=torch.empty_like(grad_weight, dtype=weight.dtype)),
        (grad_bias * factor).to(weight.dtype),
    )


@_linear_log_probs_backward.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias = args[5:8]
    grad_hidden, grad_weight, grad_bias = new_gradients(hidden, weight, bias, *args[-3:])
    return grad_hidden.to(hidden.dtype), grad_weight.to(weight.dtype), grad_bias.to(weight.dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*output[_SCORES:], *inputs[:6])
    ctx.options = inputs[6:10]


def _gradient(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    hidden, bias = saved[3], saved[5]
    need_hidden, need_weight = ctx.needs_input_grad[:2]
    need_bias = bias is not None and ctx.needs_input_grad[2]
    if grad is None:
        grad = saved[0].new_zeros(hidden.shape[:-1].numel())
    grad_hidden, grad_weight, grad_bias = _linear_log_probs_backward(
        grad, grad_entropy, *saved, *ctx.options, need_hidden, need_weight or need_bias
    )
    return (
        from_rows(grad_hidden, hidden) if need_hidden else None,
        grad_weight if need_weight else None,
        grad_bias if need_bias else None,
        *[None] * 9,
    )


_linear_log_probs.register_autograd(_gradient, setup_context=_setup)
