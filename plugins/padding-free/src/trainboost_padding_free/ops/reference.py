"""The definition of attention within documents: SDPA on each one. It serves any device."""

import torch
from torch import Tensor
from torch.nn import functional

from trainboost_kit.kernels.tensors import widen
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

_MASKED_QUERIES = 512  # where a mask is needed, it covers only this many queries


def per_document(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Tensor:
    """Takes and gives `[tokens, heads, width]`."""
    key, value = spans.gather(key), spans.gather(value)
    parts = zip(
        query.split(spans.query_lengths), key.split(spans.key_lengths), value.split(spans.key_lengths), strict=True
    )
    return torch.cat([_one_document(queries, keys, values, settings) for queries, keys, values in parts])


def _one_document(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    keys, window = key.shape[2], settings.window or key.shape[2]
    is_plain = settings.softcap is None and settings.sinks is None
    if not is_plain or query.device.type != "cpu":  # on a GPU, only flash attention takes grouped heads well
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    if is_plain and query.shape[2] == keys <= window:
        return _sdpa(query, key, value, None, settings)[0].transpose(0, 1)
    outputs, end = [], keys - query.shape[2]
    for block in query.split(_MASKED_QUERIES, 2):
        first, top, end = max(0, end + 1 - window), end, end + block.shape[2]
        distance = torch.arange(top, end, device=key.device)[:, None] - torch.arange(first, end, device=key.device)
        seen = key[:, :, first:end], value[:, :, first:end], (distance >= 0) & (distance < window)
        outputs.append((_sdpa if is_plain else _explicit)(block, *seen, settings)[0].transpose(0, 1))
    return torch.cat(outputs)


def under_mask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    """On `[1, heads, tokens, width]`, where `mask` alone says which keys a query sees."""
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1).to(query.dtype) for x in (key, value))
    is_plain = settings.softcap is None and settings.sinks is None
    return (_sdpa if is_plain else _explicit)(query, key, value, mask, settings)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, mask, settings.dropout, is_causal=mask is None, scale=settings.scale, enable_gqa=grouped
    )


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    scores = widen(query @ key.mT) * settings.scale
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat((scores, settings.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)), -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return functional.dropout(weights, settings.dropout) @ value
