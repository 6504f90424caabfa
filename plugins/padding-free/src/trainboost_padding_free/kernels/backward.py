"""Attention's gradients. Each has one writer, so there are no atomics, and every run gives the same bits.

The first kernel takes a block of queries, as the forward one does. The second takes a block of one document's keys,
and sums over the queries of all the heads that read them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import jit
from trainboost_padding_free.kernels.tiles import (
    KEY_GRADIENT,
    LOG2_E,
    QUERY_GRADIENT,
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
    stream_rows,
)
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import KEY_SOURCES, KEY_TILES, QUERY_TILES, Spans


@jit("tiles_at", "sources_at", "tokens", "window")
def _query_gradient_kernel(
    grad_query, out, tiles_at, deltas, grad, lse, query, key, value, table, sources_at, tokens,
    query_stride, key_stride, value_stride, window, inner, factor, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    head, first, query_start, queries, own_keys, prefix = find_block(table + tiles_at, HEADS, QUERIES)
    if first >= queries:
        return
    rows = first + tl.arange(0, QUERIES)
    inside, token = rows < queries, query_start + rows
    slot, statistic = token * HEADS + head, head.to(tl.int64) * tokens + token
    do = load_rows(grad + slot * VALUE_WIDTH, inside, VALUE_WIDTH, VALUE_BLOCK)
    o = load_rows(out + slot * VALUE_WIDTH, inside, VALUE_WIDTH, VALUE_BLOCK)
    delta = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(deltas + statistic, delta, inside)
    offset = tl.load(lse + statistic, inside, other=0) * LOG2_E
    q = load_rows(query + token * query_stride + head * WIDTH, inside, WIDTH, WIDTH_BLOCK)
    key += head // GROUP * WIDTH
    value += head // GROUP * VALUE_WIDTH
    sources = table + sources_at + own_keys
    own_row = tl.load(sources).to(tl.int64)

    dq = tl.zeros((QUERIES, WIDTH_BLOCK), tl.float32)
    bounds = key_ranges(first, queries, prefix, window, QUERIES, KEYS)
    for part in tl.static_range(3):
        for column in range(bounds[part], bounds[part + 1], KEYS):
            k = load_keys(key, key_stride, sources, own_row, column, queries, prefix, part, KEYS, WIDTH, WIDTH_BLOCK)
            v = load_keys(
                value, value_stride, sources, own_row, column, queries, prefix, part, KEYS, VALUE_WIDTH, VALUE_BLOCK
            )
            scores = dot_scores(q, k, inner, CAPPED, PRECISION)
            dp = tl.dot(do, tl.trans(v), input_precision=PRECISION)
            weights = tl.exp2(scores * factor - offset[:, None])
            if part != 1:
                visible = is_visible(rows[:, None], column + tl.arange(0, KEYS)[None, :], prefix, window)
                weights = tl.where(visible, weights, 0)
            ds = _score_gradient(weights, dp - delta[:, None], scores, CAPPED)
            dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION)
    store_rows(grad_query + slot * WIDTH, dq * scale, inside, WIDTH, WIDTH_BLOCK)


@jit("tiles_at", "sources_at", "tokens", "window")
def _key_gradient_kernel(
    grad_key, grad_value, tiles_at, deltas, grad, lse, query, key, value, table, sources_at, tokens,
    query_stride, key_stride, value_stride, window, inner, factor, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    key_head, first, query_start, queries, own_keys, prefix = find_block(table + tiles_at, HEADS // GROUP, KEYS)
    if first >= queries or first + KEYS <= -prefix:
        return
    columns = first + tl.arange(0, KEYS)
    inside = (columns >= -prefix) & (columns < queries)
    source = tl.load(table + sources_at + own_keys + columns, inside, other=0).to(tl.int64)
    k = load_rows(key + source * key_stride + key_head * WIDTH, inside, WIDTH, WIDTH_BLOCK)
    v = load_rows(value + source * value_stride + key_head * VALUE_WIDTH, inside, VALUE_WIDTH, VALUE_BLOCK)

    # In blocks of queries: the diagonal, then those that see every key, then the window's edge or the document's end.
    start = tl.maximum(first, 0) // QUERIES
    end = tl.cdiv(tl.maximum(tl.minimum(queries, first + KEYS + window - 1), 0), QUERIES)
    whole = tl.minimum(tl.cdiv(tl.maximum(first + KEYS - 1, 0), QUERIES), end)
    edge = tl.maximum(tl.maximum(tl.minimum(queries, first + window), 0) // QUERIES, whole)
    dk, dv = tl.zeros((KEYS, WIDTH_BLOCK), tl.float32), tl.zeros((KEYS, VALUE_BLOCK), tl.float32)
    steps = tl.arange(0, QUERIES)
    for masked in tl.static_range(2):
        for step in range((end - start - (edge - whole) if masked else edge - whole) * GROUP):
            if masked:
                block = start + step // GROUP
                row = tl.where(block < whole, block, block + edge - whole) * QUERIES
                exists = row + steps < queries
            else:
                row = (whole + step // GROUP) * QUERIES
            head, token = key_head * GROUP + step % GROUP, query_start + row
            q_starts = query + (token * query_stride + head * WIDTH) + steps * query_stride
            do_starts = grad + (token * HEADS + head) * VALUE_WIDTH + steps * (HEADS * VALUE_WIDTH)
            statistic = head.to(tl.int64) * tokens + token
            if masked:
                q = stream_rows(q_starts, exists, WIDTH, WIDTH_BLOCK)
                do = stream_rows(do_starts, exists, VALUE_WIDTH, VALUE_BLOCK)
                offset = tl.load(lse + statistic + steps, exists, other=0)
                delta = tl.load(deltas + statistic + steps, exists, other=0)
            else:
                q = stream_rows(q_starts, None, WIDTH, WIDTH_BLOCK)
                do = stream_rows(do_starts, None, VALUE_WIDTH, VALUE_BLOCK)
                offset, delta = tl.load(lse + statistic + steps), tl.load(deltas + statistic + steps)
            scores = dot_scores(k, q, inner, CAPPED, PRECISION)
            dp = tl.dot(v, tl.trans(do), input_precision=PRECISION)
            weights = tl.exp2(scores * factor - (offset * LOG2_E)[None, :])
            if masked:
                weights = tl.where(is_visible(row + steps[None, :], columns[:, None], prefix, window), weights, 0)
            dv = tl.dot(weights.to(do.dtype), do, dv, input_precision=PRECISION)
            ds = _score_gradient(weights, dp - delta[None, :], scores, CAPPED)
            dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION)

    slot = (own_keys + columns) * (HEADS // GROUP) + key_head
    store_rows(grad_key + slot * WIDTH, dk * scale, inside, WIDTH, WIDTH_BLOCK)
    store_rows(grad_value + slot * VALUE_WIDTH, dv, inside, VALUE_WIDTH, VALUE_BLOCK)


@triton.jit
def _score_gradient(weights, centred, scores, CAPPED: tl.constexpr):
    ds = weights * centred
    if CAPPED:
        ds *= 1 - scores * scores
    return ds


def backward(
    grad: Tensor, out: Tensor, lse: Tensor, query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Each document gets its own gradient for a shared key, or one program would have to visit the whole batch."""
    (tokens, heads, width), (_, key_heads, value_width) = query.shape, value.shape
    grad_query = query.new_empty(tokens, heads, width)
    grad_key = key.new_empty(spans.keys, key_heads, width)
    grad_value = key.new_empty(spans.keys, key_heads, value_width)
    shared = (
        *(torch.empty_like(lse), grad, lse, query, key, value),
        *(spans.table(query.device), spans.places[KEY_SOURCES], tokens),
        *(query.stride(0), key.stride(0), value.stride(0), *scalars(settings), settings.scale),
    )
    options = constants(QUERY_GRADIENT, query, value, settings)
    _query_gradient_kernel[(programs(spans, QUERY_TILES, heads, options["QUERIES"]),)](
        grad_query, out, spans.places[QUERY_TILES], *shared, **options
    )
    options = constants(KEY_GRADIENT, query, value, settings)
    _key_gradient_kernel[(programs(spans, KEY_TILES, key_heads, options["KEYS"]),)](
        grad_key, grad_value, spans.places[KEY_TILES], *shared, **options
    )
    return grad_query, grad_key, grad_value
