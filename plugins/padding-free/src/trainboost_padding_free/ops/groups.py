"""Runs a back end on a few documents at a time, so that its copies of shared keys stay in proportion to the queries."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.tensors import widen
from trainboost_padding_free.ops import own
from trainboost_padding_free.ops.backend import AttentionBackend
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans


@cache
def in_groups(backend: AttentionBackend) -> AttentionBackend:
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        outs, lses = zip(*(backend.forward(*each) for _, each in _groups(*arguments)), strict=True)
        return torch.cat(outs), torch.cat([each.view(outs[0].shape[1], -1) for each in lses], 1).view(-1)

    def backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = arguments[:3]
        grad_query, sums = query.new_empty(query.shape), [widen(each.new_zeros(each.shape)) for each in (key, value)]
        for rows, each in _groups(*arguments[:5]):
            own_lse = lse.view(query.shape[1], -1)[:, rows].clone(memory_format=torch.contiguous_format).view(-1)
            grad_query[rows], *copies = backend.backward(grad[rows], out[rows], own_lse, *each, *arguments[5:])
            for total, part in zip(sums, own.SUM_COPIES(copies[0], copies[1], each[3]), strict=True):
                total[: len(part)] += part
            del copies, part  # before the next group's are made
        return grad_query, sums[0].to(key.dtype), sums[1].to(value.dtype)

    return replace(backend, forward=forward, backward=backward, sums_shared_keys=True)


def _groups(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> list[tuple[slice, Any]]:
    """Each group's queries, and the arguments for it. It has a seed of its own."""
    return [
        (rows, (query[rows], key, value, group, settings._replace(seed=settings.seed and settings.seed + rows.start)))
        for rows, group in spans.groups
    ]
