"""Attention within documents beside attention under a dense mask, for the tests and for scripts/gpu-check."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainboost.testing.cases import Case, Maker
from trainboost.testing.models import Patching
from trainboost_padding_free.layout import Spans
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.ops.reference import Settings
from trainboost_padding_free.patches.patcher import Patcher


def dense_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Tensor:
    """As stock computes packed rows: every query against every key."""
    query_ends, key_ends = spans.starts(query.device, torch.long)[:, 1:]
    rows, columns = (torch.arange(len(x), device=query.device) for x in (query, key))
    owner, key_owner = torch.bucketize(rows, query_ends, right=True), torch.bucketize(columns, key_ends, right=True)
    distance = (rows + (key_ends - query_ends)[owner])[:, None] - columns
    mask = (owner[:, None] == key_owner) & (distance >= 0) & (distance < (settings.window or len(key)))
    query, key, value = (
        x.repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (query, key, value)
    )
    if settings.softcap is None:
        out = functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scale)
    else:
        scores = settings.softcap * torch.tanh(query @ key.mT * settings.scale / settings.softcap)
        out = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ value
    return out[0].transpose(0, 1)


def _case(name: str, prefix: int = 0, **options: Any) -> Case:
    def inputs(make: Maker, tokens: int, heads: int, key_heads: int, width: int) -> tuple[Any, ...]:
        lengths = [tokens // 2, 1, tokens // 8, tokens - tokens // 2 - 1 - tokens // 8]
        spans = Spans(lengths, [lengths[0], *(length + prefix for length in lengths[1:])])
        keys, settings = sum(spans.key_lengths), Settings(width**-0.5, **options)
        return make(tokens, heads, width), make(keys, key_heads, width), make(keys, key_heads, width), spans, settings

    shapes = [(9, 1, 1, 8), (131, 6, 2, 24), (850, 2, 1, 40)]
    return Case(name, lambda *args: attend(*args)[0], dense_attention, inputs, shapes, model_shape=(4096, 32, 8, 128))


CASES = [
    _case("attention"),
    _case("attention_after_prefix", prefix=37),
    _case("attention_in_window", prefix=5, window=29),
    _case("attention_capped", prefix=5, window=70, softcap=1.5),
]


def _patch(model: Any) -> Callable[[], list[Any]]:
    patcher = Patcher()
    patcher.apply(model)
    return patcher.records


PATCHING: Patching = _patch
