"""The references of the GPU kernels: attention and its gradient, written out for a few queries at a time.

Like the kernels, they pass on each query's log-sum-exp as one flat `[heads * tokens]` tensor, and keep no scores.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from trainboost_kit.host.memory import SCORE_BYTES
from trainboost_kit.kernels.tensors import widen, without_autocast
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_SOURCES, Spans

_QUERIES = 256


@without_autocast
def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, Tensor]:
    q, k, v = _by_head(query, key), _by_head(spans.gather(key), key), _by_head(spans.gather(value), key)
    out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(*q.shape[:3], 1)
    for rows, columns, _, scores, keep_scale in _blocks(q, k, spans, settings):
        total = scores.logsumexp(-1, keepdim=True)
        if settings.sinks is not None:
            total = torch.logaddexp(total, settings.sinks.to(total).view(*q.shape[:2], 1, 1))
        lse[:, :, rows] = total
        out[:, :, rows] = ((scores - total).exp() * keep_scale) @ v[:, :, columns]
    return _by_token(out, query), lse.view(-1)


@without_autocast
def backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    settings: Settings,
    grad_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each document gets its own gradient for a shared key."""
    do, o, q, k, v = (_by_head(x, key) for x in (grad, out, query, spans.gather(key), spans.gather(value)))
    lse, means = lse.view(*q.shape[:3], 1), (do * o).sum(-1, keepdim=True)
    dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, columns, corner, scores, keep_scale in _blocks(q, k, spans, settings):
        weights = (scores - lse[:, :, rows]).exp()
        ds = weights * (do[:, :, rows] @ v[:, :, columns].mT * keep_scale - means[:, :, rows])
        if settings.softcap is not None:
            ds *= 1 - (scores / settings.softcap).clamp(min=-1) ** 2
        if grad_bias is not None:
            grad_bias[:, corner[0], corner[1]] += ds.flatten(0, 1)
        ds *= settings.scale
        dq[:, :, rows] = ds @ k[:, :, columns]
        dk[:, :, columns] += (ds.mT @ q[:, :, rows]).sum(1, keepdim=True)
        dv[:, :, columns] += ((weights * keep_scale).mT @ do[:, :, rows]).sum(1, keepdim=True)
    return _by_token(dq, query), _by_token(dk, key), _by_token(dv, value)


def sum_copies(keys: Tensor, values: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    """The gradient of `Spans.gather`."""

    def total(copies: Tensor) -> Tensor:
        wide = widen(copies)
        sums = wide.new_zeros(spans.key_rows, *wide.shape[1:])
        return sums.index_add_(0, spans.section(KEY_SOURCES, wide.device), wide).to(copies.dtype)

    return total(keys), total(values)


def _blocks(
    q: Tensor, k: Tensor, spans: Spans, settings: Settings
) -> Iterator[tuple[slice, slice, tuple[slice, slice], Tensor, Tensor | float]]:
    """Some queries, the keys that they may see, their part of the bias, their scores, and dropout's factors."""
    generator = None if settings.seed is None else torch.Generator(q.device).manual_seed(int(settings.seed))
    window = settings.window or spans.keys
    for (query_start, query_end), (key_start, key_end) in spans.bounds:
        shift = key_end - query_end
        step = max(1, min(_QUERIES, SCORE_BYTES // (q.itemsize * q.shape[:2].numel() * (key_end - key_start))))
        for top in range(query_start, query_end, step):
            rows = slice(top, min(top + step, query_end))
            first = max(key_start, top + shift + 1 - window) if settings.window else key_start
            columns = slice(first, rows.stop + shift if settings.is_causal else key_end)
            scores = q[:, :, rows] @ k[:, :, columns].mT * settings.scale
            corner = _moved(rows, -query_start), _moved(columns, -key_start)
            if settings.bias is not None:
                scores += settings.bias[:, corner[0], corner[1]].unflatten(0, q.shape[:2])
            if settings.softcap is not None:
                scores = settings.softcap * torch.tanh(scores / settings.softcap)
            if settings.is_causal:
                diagonal, visible = top + shift - first, scores.new_ones(scores.shape[2:], dtype=torch.bool)
                scores.masked_fill_(~visible.tril(diagonal).triu(diagonal + 1 - window), -torch.inf)
            keep_scale: Tensor | float = 1.0
            if generator is not None:
                draws = torch.rand(scores.shape, generator=generator, device=q.device)
                keep_scale = (draws >= settings.dropout) / (1 - settings.dropout or 1)
            yield rows, columns, corner, scores, keep_scale


def _moved(span: slice, distance: int) -> slice:
    return slice(span.start + distance, span.stop + distance)


def _by_head(x: Tensor, key: Tensor) -> Tensor:
    """`[key heads, heads that share one, tokens, width]`."""
    return widen(x).transpose(0, 1).unflatten(0, (key.shape[1], -1))


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1).to(like.dtype).contiguous()
