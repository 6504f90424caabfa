"""Cross-entropy on logits that already exist. It keeps no float32 copy of them and no probabilities."""

from typing import Any, Literal

import torch
from torch import Tensor

from trainboost_fused_ops.ops.scores import SCORE, SCORE_GRADIENT, checked_labels, checked_transform
from trainboost_kit.kernels.ops import as_rows, custom_op, from_rows, require_floats


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The float32 loss of `logits [..., vocab]` against `labels [...]`. The mean over no labels is zero."""
    require_floats(logits=logits)
    if labels.shape != logits.shape[:-1] or labels.device != logits.device:
        raise ValueError(f"labels must have shape {tuple(logits.shape[:-1])} and lie on {logits.device}.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    losses = _cross_entropy(logits, labels, ignore_index, *checked_transform(logit_scale, softcap))[0]
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (labels.long() != ignore_index).sum().clamp(min=1)


@custom_op
def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    labels = checked_labels(labels, logits.shape[-1], ignore_index)
    log_probs, *_, log_total, miss = SCORE(as_rows(logits), labels, scale, softcap)
    return -log_probs, labels, log_total, miss


@_cross_entropy.register_fake
def _(logits: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, ...]:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return tuple(logits.new_empty(labels.numel(), dtype=dtype) for dtype in (wide, torch.long, wide, wide))


@custom_op
def _cross_entropy_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, log_total: Tensor, miss: Tensor, scale: float, softcap: float | None
) -> Tensor:
    rows = as_rows(logits)
    out = rows.new_empty(rows.shape)  # the caller may still need its logits
    return from_rows(SCORE_GRADIENT(out, rows, labels, log_total, miss, -grad.contiguous(), scale, softcap), logits)


@_cross_entropy_backward.register_fake
def _(grad: Tensor, logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(inputs[0], *output[1:])
    ctx.transform = inputs[3:]


def _gradient(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    return _cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.transform), None, None, None, None


_cross_entropy.register_autograd(_gradient, setup_context=_setup)
