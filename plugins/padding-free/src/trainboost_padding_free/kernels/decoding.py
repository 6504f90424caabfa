"""Attention for new tokens. A program takes the query heads of one row that share a key head, over a part of its keys.

A small batch has too few rows to fill a GPU, so each row's keys are split among several programs, whose
results a second kernel combines.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2
from trainboost_kit.kernels.tensors import dot_precision
from trainboost_padding_free.kernels.tiles import LOG2_E, dot_scores, load_rows, scalars
from trainboost_padding_free.settings import Settings

_PROGRAMS, _MAX_PARTS = 256, 16


@triton.jit
def _add_run(
    q, keys, values, start, count, hidden, part, parts, row_max, total, weighted, inner, factor,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, WIDTH_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr, PRECISION: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The online softmax over `count` keys from the row `start`, of which the first `hidden` are out of the window."""
    for column in range(tl.maximum(hidden, 0) + part * KEYS, count, parts * KEYS):
        index = column + tl.arange(0, KEYS)
        inside, rows = index < count, start + index.to(tl.int64)
        k = load_rows(keys + rows * (KEY_HEADS * WIDTH), inside, WIDTH, WIDTH_BLOCK)
        scores = tl.where(inside[None, :], dot_scores(q, k, inner, CAPPED, PRECISION), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        weights, decay = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(weights, 1)
        v = load_rows(values + rows * (KEY_HEADS * VALUE_WIDTH), inside, VALUE_WIDTH, VALUE_BLOCK)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision=PRECISION)
    return row_max, total, weighted


@jit("depth", "capacity", "window", "parts")
def _parts_kernel(
    sums, lses, query, prompt_keys, prompt_values, own_keys, own_values, slots, runs, length,
    depth, capacity, parts, window, inner, factor,
    GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, WIDTH_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr,
    PRECISION: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, key_head, part = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS, tl.program_id(1)
    members = tl.arange(0, GROUP_BLOCK)
    inside, heads = members < GROUP, tl.program_id(0).to(tl.int64) * GROUP + members
    q = load_rows(query + heads * WIDTH, inside, WIDTH, WIDTH_BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    runs += slot * depth * 2
    steps = tl.load(length + row).to(tl.int32)
    hidden = steps - window
    for level in range(depth):
        hidden += tl.load(runs + 2 * level + 1)
    row_max = tl.full((GROUP_BLOCK,), -1e30, tl.float32)
    total, weighted = tl.zeros((GROUP_BLOCK,), tl.float32), tl.zeros((GROUP_BLOCK, VALUE_BLOCK), tl.float32)
    for level in range(depth):
        start, count = tl.load(runs + 2 * level), tl.load(runs + 2 * level + 1)
        row_max, total, weighted = _add_run(
            q, prompt_keys + key_head * WIDTH, prompt_values + key_head * VALUE_WIDTH, start, count, hidden, part,
            parts, row_max, total, weighted, inner, factor, KEY_HEADS, WIDTH, VALUE_WIDTH, WIDTH_BLOCK, VALUE_BLOCK,
            CAPPED, PRECISION, KEYS,
        )  # fmt: skip
        hidden -= count
    row_max, total, weighted = _add_run(
        q, own_keys + key_head * WIDTH, own_values + key_head * VALUE_WIDTH, slot * capacity, steps, hidden, part,
        parts, row_max, total, weighted, inner, factor, KEY_HEADS, WIDTH, VALUE_WIDTH, WIDTH_BLOCK, VALUE_BLOCK,
        CAPPED, PRECISION, KEYS,
    )  # fmt: skip
    total, places = tl.maximum(total, 1e-30), heads * parts + part  # a part may have had no key
    columns = tl.arange(0, VALUE_BLOCK)
    tl.store(sums + places[:, None] * VALUE_BLOCK + columns[None, :], weighted / total[:, None], inside[:, None])
    tl.store(lses + places, row_max + tl.log2(total), inside)


@jit("parts")
def _join_kernel(
    out, sums, lses, sinks, parts,
    HEADS: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_BLOCK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    head, part, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, VALUE_BLOCK)
    places, inside = head * parts + part, part < parts
    totals = tl.load(lses + places, inside, other=-1e30)
    sink = -1e30 if sinks is None else tl.load(sinks + head % HEADS).to(tl.float32) * LOG2_E
    row_max = tl.maximum(tl.max(totals), sink)
    shares = tl.exp2(totals - row_max)
    found = tl.load(sums + places[:, None] * VALUE_BLOCK + columns[None, :], inside[:, None], other=0)
    joined = tl.sum(found * shares[:, None], 0) / (tl.sum(shares) + tl.exp2(sink - row_max))
    tl.store(out + head * VALUE_WIDTH + columns, joined, columns < VALUE_WIDTH)


def attend_new_tokens(
    query: Tensor,
    prompt: tuple[Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    slots: Tensor,
    runs: Tensor,
    steps: Tensor,
    settings: Settings,
) -> Tensor:
    rows, heads, width = query.shape
    key_heads = prompt[0].shape[1] // width
    value_width, group = prompt[1].shape[1] // key_heads, heads // key_heads
    width_block, value_block, group_block = (max(16, next_power_of_2(each)) for each in (width, value_width, group))
    parts = min(_MAX_PARTS, cdiv(_PROGRAMS, rows * key_heads))
    sums = query.new_empty(rows * heads, parts, value_block, dtype=torch.float32)
    lses, out = sums.new_empty(rows * heads, parts), query.new_empty(rows, heads, value_width)
    sizes = {"VALUE_WIDTH": value_width, "VALUE_BLOCK": value_block}
    _parts_kernel[rows * key_heads, parts](
        *(sums, lses, query, *prompt, *own, slots, runs, steps, runs.shape[1], own[0].shape[1], parts),
        *scalars(settings),
        **sizes,
        GROUP=group,
        GROUP_BLOCK=group_block,
        KEY_HEADS=key_heads,
        WIDTH=width,
        WIDTH_BLOCK=width_block,
        CAPPED=settings.softcap is not None,
        PRECISION=dot_precision(),
        KEYS=32 if max(width_block, value_block) * query.itemsize <= 256 else 16,
        num_stages=2,
        **({} if describe(query.device).is_amd else {"maxnreg": 255}),  # without a limit, ptxas spills on a B200
    )
    _join_kernel[(rows * heads,)](out, sums, lses, settings.sinks, parts, HEADS=heads, PARTS=_MAX_PARTS, **sizes)
    return out
