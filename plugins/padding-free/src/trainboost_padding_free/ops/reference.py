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
    is_plain = settings.softcap is None and settings.sinks is None and settings.bias is None
    if not is_plain or query.device.type != "cpu":  # on a GPU, only flash attention takes grouped heads well
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    if is_plain and (not settings.is_causal or query.shape[2] == keys <= window):
        return _sdpa(query, key, value, None, settings)[0].transpose(0, 1)
    outputs, shift = [], keys - query.shape[2]
    for index, block in enumerate(query.split(_MASKED_QUERIES, 2)):
        top, end = index * _MASKED_QUERIES, index * _MASKED_QUERIES + block.shape[2]
        seen = slice(max(0, top + shift + 1 - window), end + shift) if settings.is_causal else slice(0, keys)
        places = torch.arange(keys, device=key.device)
        distance = torch.arange(top + shift, end + shift, device=key.device)[:, None] - places[seen]
        mask = ((distance >= 0) & (distance < window)) | (not settings.is_causal)
        part = settings if settings.bias is None else settings._replace(bias=settings.bias[:, top:end, seen])
        found = (_sdpa if is_plain else _explicit)(block, key[:, :, seen], value[:, :, seen], mask, part)
        outputs.append(found[0].transpose(0, 1))
    return torch.cat(outputs)


def under_mask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    """On `[1, heads, tokens, width]`, where `mask` alone says which keys a query sees."""
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1).to(query.dtype) for x in (key, value))
    is_plain = settings.softcap is None and settings.sinks is None
    return (_sdpa if is_plain else _explicit)(query, key, value, mask, settings)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    grouped, is_causal = query.shape[1] != key.shape[1], mask is None and settings.is_causal
    return functional.scaled_dot_product_attention(
        query, key, value, mask, settings.dropout, is_causal=is_causal, scale=settings.scale, enable_gqa=grouped
    )


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    scores = widen(query @ key.mT) * settings.scale
    if settings.bias is not None:
        scores = scores + settings.bias
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat((scores, settings.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)), -1)
    weights = scores.softmax(-1)[..., : key.shape[2]].to(value.dtype)
    return functional.dropout(weights, settings.dropout) @ value
