"""Scores rows of logits against their labels: the part that plain cross-entropy and the fused head share.

    z = softcap tanh(scale logits / softcap)      p = softmax(z)      log_prob = log p[label]

    mean_logits = mean(z)      log_sum_sq_probs = log sum p^2

    d log_prob / d logits = ([j = label] - p) scale (1 - (z / softcap)^2)

At the label, 1 - p cancels when the model is confident. So it uses `miss`, the sum of the other probabilities.
A negative label marks a row to skip; all its results are zero.
"""

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.kernels.backends import Kernel, Native, Triton
from trainboost_kit.kernels.tensors import widen


def checked_labels(labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    """Flat labels, with -1 for `ignore_index`. The kernels index memory by label, so this checks their range."""
    labelled_rows(labels, vocab, ignore_index)
    labels = labels.reshape(-1).long()
    return labels.masked_fill(labels == ignore_index, -1)


def labelled_rows(labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    """The flat indices that have a label, on the host. The same wait for the device checks the labels' range."""
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"labels must hold token numbers, not {labels.dtype}.")
    labels = labels.reshape(-1).cpu().long()  # a narrow integer would wrap round in the comparisons
    rows = (labels != ignore_index).nonzero()[:, 0]
    found = labels[rows]
    stray = found[(found < 0) | (found >= vocab)]
    if len(stray):
        raise ValueError(
            f"The label {int(stray[0])} is outside the vocabulary of {vocab} tokens. Use the model's own "
            f"tokenizer or resize its embeddings, and mark unlabelled positions with {ignore_index}."
        )
    return rows


def checked_transform(logit_scale: float, softcap: float | None) -> tuple[float, float | None]:
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}.")
    return float(logit_scale), None if softcap is None else float(softcap)


def transform(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = widen(logits) * scale
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def transform_slope(z: Tensor, scale: float, softcap: float | None) -> Tensor | float:
    return scale if softcap is None else scale * (1 - (z / softcap).square())


def _score(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, ...]:
    z, index = transform(logits, scale, softcap), labels.clamp(min=0)[:, None]
    log_p = z.log_softmax(-1)
    p = log_p.exp()
    log_probs, entropy = log_p.gather(1, index)[:, 0], -(p * log_p.nan_to_num(neginf=0)).sum(-1)
    moments = z.mean(-1), p.square().sum(-1).log()
    results = log_probs, entropy, z.argmax(-1) == labels, *moments, z.logsumexp(-1), p.scatter_(1, index, 0).sum(-1)
    return tuple(result.masked_fill(labels < 0, 0) for result in results)


def _score_gradient(
    out: Tensor,
    logits: Tensor,
    labels: Tensor,
    log_total: Tensor,
    miss: Tensor,
    weights: Tensor,
    scale: float,
    softcap: float | None,
) -> Tensor:
    z = transform(logits, scale, softcap)
    grad = (z - log_total[:, None]).exp_().neg_().scatter_(1, labels.clamp(min=0)[:, None], miss[:, None])
    grad *= weights[:, None] * transform_slope(z, scale, softcap)
    return out.copy_(grad.masked_fill_(labels[:, None] < 0, 0))


# Returns log_probs, entropy, is_top1, mean_logits, log_sum_sq_probs, log_total and miss.
SCORE = Kernel(
    _score,
    Triton("trainboost_fused_ops.kernels.scores:score"),
    Native(native.LIBRARY, native.score),
    rows={0: 0, 1: 0},
)
# Writes each row's gradient, times its weight, into a contiguous `out`, which may be `logits` itself.
SCORE_GRADIENT = Kernel(
    _score_gradient,
    Triton("trainboost_fused_ops.kernels.scores:score_gradient"),
    Native(native.LIBRARY, native.score_gradient),
    rows=dict.fromkeys(range(6), 0),
)
