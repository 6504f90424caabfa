"""Attention's forward pass. A program takes a block of one head's queries, with an online softmax over the keys."""

import torch
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import jit
from trainboost_padding_free.kernels.tiles import (
    FORWARD,
    LOG2_E,
    constants,
    dot_scores,
    find_block,
    is_visible,
    key_ranges,
    load_keys,
    load_rows,
    programs,
    scalars,
    store_rows,
)
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_SOURCES, QUERY_TILES, Spans


@jit("tiles_at", "sources_at", "tokens", "window")
def _forward_kernel(
    out, lse, query, key, value, sinks, table, tiles_at, sources_at, tokens,
    query_stride, key_stride, value_stride, window, inner, factor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, first, query_start, queries, own_keys, prefix = find_block(table + tiles_at, HEADS, QUERIES)
    if first >= queries:
        return
    rows = first + tl.arange(0, QUERIES)
    inside, token = rows < queries, query_start + rows
    q = load_rows(query + token * query_stride + head * WIDTH, inside, WIDTH, WIDTH_BLOCK)
    key += head // GROUP * WIDTH
    value += head // GROUP * VALUE_WIDTH
    sources = table + sources_at + own_keys
    own_row = tl.load(sources).to(tl.int64)

    row_max = tl.full((QUERIES,), -1e30, tl.float32)  # finite, since a window can hide a whole block from a query
    total = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.load(sinks + head).to(tl.float32) * LOG2_E)
        total += 1
    weighted = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
    bounds = key_ranges(first, queries, prefix, window, QUERIES, KEYS)
    for part in tl.static_range(3):
        for column in range(bounds[part], bounds[part + 1], KEYS):
            k = load_keys(key, key_stride, sources, own_row, column, queries, prefix, part, KEYS, WIDTH, WIDTH_BLOCK)
            scores = dot_scores(q, k, inner, CAPPED, PRECISION)
            if part != 1:
                visible = is_visible(rows[:, None], column + tl.arange(0, KEYS)[None, :], prefix, window)
                scores = tl.where(visible, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, total = new_max, total * decay + tl.sum(weights, 1)
            v = load_keys(
                value, value_stride, sources, own_row, column, queries, prefix, part, KEYS, VALUE_WIDTH, VALUE_BLOCK
            )
            weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision=PRECISION)

    store_rows(out + (token * HEADS + head) * VALUE_WIDTH, weighted / total[:, None], inside, VALUE_WIDTH, VALUE_BLOCK)
    tl.store(lse + head.to(tl.int64) * tokens + token, (row_max + tl.log2(total)) / LOG2_E, inside)


def forward(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    out = query.new_empty(tokens, heads, value.shape[2])
    lse = query.new_empty(heads * tokens, dtype=torch.float32)
    options = constants(FORWARD, query, value, settings)
    _forward_kernel[(programs(spans, QUERY_TILES, heads, options["QUERIES"]),)](
        *(out, lse, query, key, value, settings.sinks),
        *(spans.table(query.device), spans.places[QUERY_TILES], spans.places[KEY_SOURCES], tokens),
        *(query.stride(0), key.stride(0), value.stride(0), *scalars(settings)),
        **options,
    )
    return out, lse
