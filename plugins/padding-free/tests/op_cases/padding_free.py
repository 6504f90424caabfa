"""Attention within documents beside attention under a dense mask, for the tests and for scripts/gpu-check."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainboost_kit.testing.cases import Case, Maker
from trainboost_padding_free.ops import choice
from trainboost_padding_free.ops.attention import attend
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans


def attend_by_token(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    """`attend` from and to `[tokens, heads, width]`."""
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return attend(query, key, value, *options).squeeze(0)


def dense_attention(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> Tensor:
    """As stock computes packed rows: every query against every key."""
    key, value = spans.gather(key), spans.gather(value)
    query_ends, key_ends = spans.starts(query.device, torch.long)[:, 1:]
    rows, columns = (torch.arange(len(x), device=query.device) for x in (query, key))
    owner, key_owner = torch.bucketize(rows, query_ends, right=True), torch.bucketize(columns, key_ends, right=True)
    distance = (rows + (key_ends - query_ends)[owner])[:, None] - columns
    mask = owner[:, None] == key_owner
    if settings.is_causal:
        mask &= (distance >= 0) & (distance < (settings.window or len(key)))
    query, key, value = (
        x.repeat_interleave(query.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (query, key, value)
    )
    if settings.softcap is None and settings.sinks is None and settings.bias is None:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scale)[0].transpose(0, 1)
    scores = query @ key.mT * settings.scale
    if settings.bias is not None:
        query_starts, key_starts = spans.starts(query.device, torch.long)
        scores = scores + settings.bias[:, rows - query_starts[owner]][:, :, columns - key_starts[key_owner]]
    if settings.softcap is not None:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat((scores, settings.sinks.view(1, -1, 1, 1).expand(-1, -1, len(rows), 1)), -1)
    return (scores.softmax(-1)[..., : len(columns)] @ value)[0].transpose(0, 1)


def _uneven(tokens: int, prefix: int = 0) -> Spans:
    lengths = [tokens // 2, 1, tokens // 8, tokens - tokens // 2 - 1 - tokens // 8]
    return Spans(lengths, [lengths[0], *(length + prefix for length in lengths[1:])])


def _nested(tokens: int) -> Spans:
    """Each document shares a prefix with the one before it, in place."""
    lengths, paths = _uneven(tokens).query_lengths, [np.arange(0)]
    shares = [0, lengths[0] // 2, lengths[0] // 2 + 1, lengths[0] // 4]
    for end, length, shared in zip(np.cumsum(lengths), lengths, shares, strict=True):
        paths.append(np.concatenate((paths[-1][:shared], np.arange(end - length, end))))
    return Spans(lengths, [*map(len, paths[1:])], np.concatenate(paths))


def _equal(tokens: int) -> Spans:
    return Spans([tokens // 2] * 2, [tokens // 2] * 2)


def _crossed(tokens: int) -> Spans:
    lengths = _uneven(tokens).query_lengths
    return Spans(lengths, [lengths[2], lengths[0] + 3, 1, lengths[3]])


def _case(
    name: str,
    documents: Callable[[int], Spans] = _uneven,
    shapes: Sequence[tuple[int, ...]] = ((9, 1, 1, 8), (131, 6, 2, 24), (850, 2, 1, 40)),
    model_shape: tuple[int, ...] = (4096, 32, 8, 128),
    backend: str | None = None,
    has_sinks: bool = False,
    has_bias: bool = False,
    **options: Any,
) -> Case:
    """A shape is tokens, heads, key heads and width, and then the values' width if that differs."""

    def inputs(make: Maker, tokens: int, heads: int, key_heads: int, *widths: int) -> tuple[Any, ...]:
        spans, settings = documents(tokens), Settings(widths[0] ** -0.5, **options)
        query, key = make(spans.queries, heads, widths[0]), make(spans.key_rows, key_heads, widths[0])
        sinks = [make(heads, scale=2)] if has_sinks else []
        value = make(spans.key_rows, key_heads, widths[-1])
        bias = [make(heads, spans.max_queries + 1, spans.max_keys + 2)] if has_bias else []
        return query, key, value, spans, settings, *sinks, *bias

    def with_tensors(args: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor, Spans, Settings]:
        settings = args[4]._replace(sinks=args[5] if has_sinks else None, bias=args[-1] if has_bias else None)
        return args[0], args[1], args[2], args[3], settings

    return Case(
        name,
        lambda *args: attend_by_token(*with_tensors(args), backend),
        lambda *args: dense_attention(*with_tensors(args)),
        inputs,
        shapes,
        model_shape,
    )


_WIDE = (41, 2, 1, 256), (70, 2, 2, 192, 128), (33, 2, 1, 72)

CASES = [
    _case("attention"),
    _case("attention_after_prefix", partial(_uneven, prefix=37)),
    _case("attention_in_window", partial(_uneven, prefix=5), window=29),
    _case("attention_capped", partial(_uneven, prefix=5), window=70, softcap=1.5),
    _case("attention_with_sinks", _nested, model_shape=(2048, 64, 8, 64), has_sinks=True, window=128),
    _case("attention_wide_heads", _nested, _WIDE, model_shape=(4096, 16, 8, 256), backend="triton", softcap=50.0),
    # Whichever is fastest, each back end runs where it can.
    _case("attention_by_triton", _nested, backend="triton"),
    _case("attention_by_torch_varlen", _nested, backend="torch varlen", window=100),
    _case("attention_by_torch_efficient", _nested, backend="torch efficient", window=100),
    _case("attention_by_cudnn", _nested, backend="cudnn"),
    _case("attention_by_cudnn_on_equal_rows", _equal, backend="cudnn"),
]
ENCODER_CASES = [  # on a GPU, these run the reference
    _case("attention_to_all_keys", _crossed, is_causal=False),
    _case("attention_to_all_keys_with_bias", _crossed, has_bias=True, is_causal=False),
    _case("attention_with_bias", _nested, has_bias=True, window=70, softcap=3.0),
]
if find_spec("flash_attn") is not None:
    CASES.append(_case("attention_by_flash_attn", _nested, backend="flash-attn", window=100, softcap=1.5))

forget_timings = choice.FASTEST.clear
