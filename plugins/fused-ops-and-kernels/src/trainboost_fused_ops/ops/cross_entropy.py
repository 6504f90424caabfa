"""Cross-entropy on logits that already exist. It keeps no float32 copy of them and no probabilities."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops.ops.scores import SCORE, SCORE_GRADIENT, checked_labels, checked_transform
from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import as_rows, from_rows, require_floats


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
    losses = _cross_entropy(logits, labels, ignore_index, *checked_transform(logit_scale, softcap))
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (labels.long() != ignore_index).sum().clamp(min=1)


class _Saved(NamedTuple):
    labels: Tensor
    log_total: Tensor
    miss: Tensor


@Op
def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, scale: float, softcap: float | None
) -> tuple[Tensor, _Saved]:
    labels = checked_labels(labels, logits.shape[-1], ignore_index)
    log_probs, *_, log_total, miss = SCORE(as_rows(logits), labels, scale, softcap)
    return -log_probs, _Saved(labels, log_total, miss)


@_cross_entropy.register_fake
def _(logits: Tensor, labels: Tensor) -> tuple[Tensor, _Saved]:
    wide = torch.promote_types(logits.dtype, torch.float32)
    losses, *saved = (logits.new_empty(labels.numel(), dtype=dtype) for dtype in (wide, torch.long, wide, wide))
    return losses, _Saved(*saved)


@_cross_entropy.register_backward
def _(grad: Tensor, logits: Tensor, scale: float, softcap: float | None, saved: _Saved) -> Gradients:
    rows = as_rows(logits)
    out = rows.new_empty(rows.shape)  # not in place, since the caller may still need its logits
    return {"logits": from_rows(SCORE_GRADIENT(out, rows, *saved, -grad.contiguous(), scale, softcap), logits)}
