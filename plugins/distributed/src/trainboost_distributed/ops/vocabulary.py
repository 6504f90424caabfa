"""Scores labels from logits whose columns are split among ranks. Only a few numbers for each token travel.

With m the largest logit of a token, z = logits - m and s = sum(e^z):

    log p = z[label] - log s        entropy = log s - sum(z e^z) / s        d log p / d logits = onehot - e^z / s
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainboost_distributed.ranks import Group
from trainboost_kit.kernels.tensors import widen


def score_labels(logits: Tensor, columns: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probability, entropy and whether the label is likeliest.

    `logits` is `[tokens, own columns]`, and `columns` holds each label less this rank's first column.
    With no `group`, this rank has every column.
    """
    return _Scores.apply(logits, columns, group)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        is_here = (columns >= 0) & (columns < logits.shape[1])
        columns = (columns * is_here)[:, None]
        largest = widen(logits.amax(1))
        if group is not None:
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
        shifted = logits - largest[:, None]
        at_label, weights = shifted.gather(1, columns)[:, 0] * is_here, shifted.exp()
        sums = torch.stack([at_label, weights.sum(1), shifted.mul_(weights).sum(1)])
        if group is not None:
            dist.all_reduce(sums, group=group)
        at_label, total, moment = sums
        ctx.save_for_backward(weights.div_(total[:, None]), columns, is_here)
        entropy, is_top1 = total.log() - moment / total, at_label == 0
        ctx.mark_non_differentiable(entropy, is_top1)
        return at_label - total.log(), entropy, is_top1

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor, None, None]:
        probabilities, columns, is_here = ctx.saved_tensors
        return (probabilities * -grad[:, None]).scatter_add_(1, columns, (grad * is_here)[:, None]), None, None
