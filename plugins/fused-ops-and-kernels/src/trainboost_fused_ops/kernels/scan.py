"""The scan. Kernels that need no state give each program one chunk. Those that carry the state give each program one
head and some value channels, and take it through a tree of chunks in order.

All products are of float32 numbers, so that 16-bit inputs lose nothing more. For bfloat16 they run in TF32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_fused_ops.operands import Recurrence
from trainboost_kit.contracts.recurrent import CHUNK, PREVIOUS
from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.launching import cdiv, jit, next_power_of_2
from trainboost_kit.kernels.tensors import dot_precision

_C, _PREVIOUS = tl.constexpr(CHUNK), tl.constexpr(PREVIOUS)
_MOST_STATE_BYTES = 1 << 30  # backward holds two states for each chunk, and takes as many heads at once as fit
_VALUES = 16


@triton.jit
def _rows(chunks, index):
    lanes = tl.arange(0, _C)
    return tl.load(chunks + 4 * index).to(tl.int64) + lanes, lanes < tl.load(chunks + 4 * index + 1)


@triton.jit
def _vectors(x, stride, row, inside, head, column, WIDTH: tl.constexpr):
    places = x + row[:, None] * stride + head * WIDTH + column[None, :]
    return tl.load(places, inside[:, None] & (column < WIDTH)[None, :], other=0).to(tl.float32)


@triton.jit
def _scratch(x, row, inside, head, column, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """What an earlier kernel wrote, in float32."""
    places = x + (row[:, None] * HEADS + head) * WIDTH + column[None, :]
    return tl.load(places, inside[:, None] & (column < WIDTH)[None, :], other=0)


@triton.jit
def _put(x, values, stride, row, inside, head, column, WIDTH: tl.constexpr):
    places = x + row[:, None] * stride + head * WIDTH + column[None, :]
    tl.store(places, values, inside[:, None] & (column < WIDTH)[None, :])


@triton.jit
def _state(states, index, keys, values, KEYS: tl.constexpr, VALUES: tl.constexpr):
    places = states + tl.cast(index, tl.int64) * (KEYS * VALUES) + keys[:, None] * VALUES + values[None, :]
    return places, (keys < KEYS)[:, None] & (values < VALUES)[None, :]


@triton.jit
def _square(squares, index):
    return squares + tl.cast(index, tl.int64) * (_C * _C) + tl.arange(0, _C)[:, None] * _C + tl.arange(0, _C)[None, :]


@triton.jit
def _decay(g):
    i, j = tl.arange(0, _C)[:, None], tl.arange(0, _C)[None, :]
    return tl.where(i >= j, tl.exp(tl.cumsum(tl.where(i > j, g[:, None], 0), 0)), 0)


@triton.jit
def _factors(g, beta, row, inside, head, HEADS: tl.constexpr):
    """e^G, w, e^G[last] and beta."""
    own = tl.load(g + row * HEADS + head, inside, other=0)
    later = tl.where(tl.arange(0, _C)[:, None] < tl.arange(0, _C)[None, :], own[None, :], 0)
    betas = tl.load(beta + row * HEADS + head, inside, other=0)
    return tl.exp(tl.cumsum(own, 0)), tl.exp(tl.sum(later, 1)), tl.exp(tl.sum(own, 0)), betas


@jit()
def _pairs_kernel(
    scores, inverses, query, query_stride, key, key_stride, g, beta, chunks,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A, and under the delta rule (1 + N)^-1."""
    head, index = tl.program_id(1), tl.program_id(0) * HEADS + tl.program_id(1)
    row, inside = _rows(chunks, tl.program_id(0))
    products, gram = tl.zeros((_C, _C), tl.float32), tl.zeros((_C, _C), tl.float32)
    for start in range(0, KEYS, 32):
        k = _vectors(key, key_stride, row, inside, head // GROUP, start + tl.arange(0, 32), KEYS)
        q = _vectors(query, query_stride, row, inside, head // GROUP, start + tl.arange(0, 32), KEYS)
        products = tl.dot(q, tl.trans(k), products, input_precision=PRECISION)
        if inverses is not None:
            gram = tl.dot(k, tl.trans(k), gram, input_precision=PRECISION)
    decay = _decay(tl.load(g + row * HEADS + head, inside, other=0))
    tl.store(_square(scores, index), products * decay)
    if inverses is not None:
        i, j = tl.arange(0, _C)[:, None], tl.arange(0, _C)[None, :]
        system = tl.where(i > j, tl.load(beta + row * HEADS + head, inside, other=0)[:, None] * gram * decay, 0)
        inverse = tl.where(i == j, 1.0, 0.0)
        for step in range(tl.load(chunks + 4 * tl.program_id(0) + 1) - 1):
            inverse -= tl.sum(tl.where(j == step, system, 0), 1)[:, None] * tl.sum(tl.where(i == step, inverse, 0), 0)
        tl.store(_square(inverses, index), inverse)


@jit("initial_count", "first_head")
def _states_kernel(
    out, starts, ends, scores, inverses, query, query_stride, key, key_stride, value, value_stride, g, beta, initial,
    initial_count, chunks, trees, first_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    VALUES: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    """Backward passes `starts`, which receives each chunk's first state. `out` then receives U, not the output."""
    head, keys = first_head + tl.program_id(1), tl.arange(0, KEY_BLOCK)
    values = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    state = tl.zeros((KEY_BLOCK, VALUE_BLOCK), tl.float32)
    for chunk in range(tl.load(trees + tl.program_id(0)), tl.load(trees + tl.program_id(0) + 1)):
        source, target = tl.load(chunks + 4 * chunk + 2), tl.load(chunks + 4 * chunk + 3)
        if source != _PREVIOUS:
            tl.debug_barrier()  # other threads of this program may have stored it
            places, fits = _state(ends, (source - initial_count) * HEADS + head, keys, values, KEYS, VALUES)
            state = tl.load(places, fits & (source >= initial_count), other=0)
            if initial is not None:
                places, fits = _state(initial, source * HEADS + head, keys, values, KEYS, VALUES)
                state += tl.load(places, fits & (source >= 0) & (source < initial_count), other=0)
        row, inside = _rows(chunks, chunk)
        growth, fade, whole, betas = _factors(g, beta, row, inside, head, HEADS)
        k = _vectors(key, key_stride, row, inside, head // GROUP, keys, KEYS)
        u = betas[:, None] * _vectors(value, value_stride, row, inside, head, values, VALUES)
        if inverses is not None:
            u -= (betas * growth)[:, None] * tl.dot(k, state, input_precision=PRECISION)
            u = tl.dot(tl.load(_square(inverses, chunk * HEADS + head)), u, input_precision=PRECISION)
        if starts is None:
            q = _vectors(query, query_stride, row, inside, head // GROUP, keys, KEYS)
            found = growth[:, None] * tl.dot(q, state, input_precision=PRECISION)
            found = tl.dot(tl.load(_square(scores, chunk * HEADS + head)), u, found, input_precision=PRECISION)
        else:
            found, own = u, chunk * tl.num_programs(1) + tl.program_id(1)
            start_places, start_fits = _state(starts, own, keys, values, KEYS, VALUES)
            tl.store(start_places, state, start_fits)
        _put(out, found, HEADS * VALUES, row, inside, head, values, VALUES)
        state = tl.dot(tl.trans(k), fade[:, None] * u, whole * state, input_precision=PRECISION)
        if target >= 0:
            end_places, end_fits = _state(ends, (target - initial_count) * HEADS + head, keys, values, KEYS, VALUES)
            tl.store(end_places, state, end_fits)


@jit("first_head")
def _state_gradient_kernel(
    grad_r, grad_chunk_ends, grad_slots, grad, scores, inverses, query, query_stride, key, key_stride, g, beta,
    chunks, trees, first_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    VALUES: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
):  # fmt: skip
    head, keys = first_head + tl.program_id(1), tl.arange(0, KEY_BLOCK)
    values = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    first, end = tl.load(trees + tl.program_id(0)), tl.load(trees + tl.program_id(0) + 1)
    state = tl.zeros((KEY_BLOCK, VALUE_BLOCK), tl.float32)
    for step in range(end - first):
        chunk = end - 1 - step
        source, target = tl.load(chunks + 4 * chunk + 2), tl.load(chunks + 4 * chunk + 3)
        if target >= 0:
            end_places, end_fits = _state(grad_slots, target * HEADS + head, keys, values, KEYS, VALUES)
            state += tl.load(end_places, end_fits, other=0)
        own = chunk * tl.num_programs(1) + tl.program_id(1)
        places, fits = _state(grad_chunk_ends, own, keys, values, KEYS, VALUES)
        tl.store(places, state, fits)
        row, inside = _rows(chunks, chunk)
        growth, fade, whole, betas = _factors(g, beta, row, inside, head, HEADS)
        k = _vectors(key, key_stride, row, inside, head // GROUP, keys, KEYS)
        upstream = _vectors(grad, HEADS * VALUES, row, inside, head, values, VALUES)
        r = fade[:, None] * tl.dot(k, state, input_precision=PRECISION)
        r = tl.dot(tl.trans(tl.load(_square(scores, chunk * HEADS + head))), upstream, r, input_precision=PRECISION)
        state *= whole
        if inverses is not None:
            r = tl.dot(tl.trans(tl.load(_square(inverses, chunk * HEADS + head))), r, input_precision=PRECISION)
            state = tl.dot(tl.trans(k), -(betas * growth)[:, None] * r, state, input_precision=PRECISION)
        _put(grad_r, r, HEADS * VALUES, row, inside, head, values, VALUES)
        q = _vectors(query, query_stride, row, inside, head // GROUP, keys, KEYS)
        state = tl.dot(tl.trans(q), growth[:, None] * upstream, state, input_precision=PRECISION)
        if source != _PREVIOUS:
            places, fits = _state(grad_slots, source * HEADS + head, keys, values, KEYS, VALUES)
            tl.store(places, state + tl.load(places, fits & (source >= 0), other=0), fits & (source >= 0))
            tl.debug_barrier()
            state = tl.zeros((KEY_BLOCK, VALUE_BLOCK), tl.float32)


@jit("first_head")
def _input_gradient_kernel(
    grad_query, grad_key, grad_value, grad_g, grad_beta, grad, grad_r, grad_chunk_ends, updates, starts, scores,
    query, query_stride, key, key_stride, value, value_stride, g, beta, chunks, first_head,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    VALUES: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    chunk, head, lanes = tl.program_id(0), first_head + tl.program_id(1), tl.arange(0, 32)
    row, inside = _rows(chunks, chunk)
    growth, fade, whole, betas = _factors(g, beta, row, inside, head, HEADS)
    pairs, system, by_beta = tl.zeros((_C, _C), tl.float32), tl.zeros((_C, _C), tl.float32), tl.zeros((_C,), tl.float32)
    for first in range(0, VALUES, 32):
        u = tl.trans(_scratch(updates, row, inside, head, first + lanes, HEADS, VALUES))
        r = _scratch(grad_r, row, inside, head, first + lanes, HEADS, VALUES)
        upstream = _vectors(grad, HEADS * VALUES, row, inside, head, first + lanes, VALUES)
        pairs = tl.dot(upstream, u, pairs, input_precision=PRECISION)
        if DELTA:
            system = tl.dot(-r, u, system, input_precision=PRECISION)
        by_beta += tl.sum(r * _vectors(value, value_stride, row, inside, head, first + lanes, VALUES), 1)
        _put(grad_value, betas[:, None] * r, HEADS * VALUES, row, inside, head, first + lanes, VALUES)
    i, j = tl.arange(0, _C)[:, None], tl.arange(0, _C)[None, :]
    decay = _decay(tl.load(g + row * HEADS + head, inside, other=0))
    terms = tl.where(i > j, pairs * tl.load(_square(scores, chunk * HEADS + head)), 0)
    by_growth, by_fade, by_whole = tl.sum(terms, 1) - tl.sum(terms, 0), tl.zeros((_C,), tl.float32), 0.0
    pairs, system = pairs * decay, tl.where(i > j, system * decay, 0)
    for start in range(0, KEYS, 16):  # wider tiles would spill registers
        keys = start + tl.arange(0, 16)
        of_q = tl.zeros((_C, 16), tl.float32)
        of_k, reads = tl.zeros_like(of_q), tl.zeros_like(of_q)
        for first in range(0, VALUES, 32):
            own = chunk * tl.num_programs(1) + tl.program_id(1)
            places, fits = _state(starts, own, keys, first + lanes, KEYS, VALUES)
            state = tl.trans(tl.load(places, fits, other=0))
            places, fits = _state(grad_chunk_ends, own, keys, first + lanes, KEYS, VALUES)
            grad_state = tl.trans(tl.load(places, fits, other=0))
            by_whole += tl.sum(state * grad_state)
            vectors = _vectors(grad, HEADS * VALUES, row, inside, head, first + lanes, VALUES)
            of_q = tl.dot(vectors, state, of_q, input_precision=PRECISION)
            vectors = _scratch(updates, row, inside, head, first + lanes, HEADS, VALUES)
            of_k = tl.dot(vectors, grad_state, of_k, input_precision=PRECISION)
            if DELTA:
                vectors = _scratch(grad_r, row, inside, head, first + lanes, HEADS, VALUES)
                reads = tl.dot(vectors, state, reads, input_precision=PRECISION)
        q = _vectors(query, query_stride, row, inside, head // GROUP, keys, KEYS)
        k = _vectors(key, key_stride, row, inside, head // GROUP, keys, KEYS)
        of_q, of_k = growth[:, None] * of_q, fade[:, None] * of_k
        by_growth, by_fade = by_growth + tl.sum(of_q * q, 1), by_fade + tl.sum(of_k * k, 1)
        of_q = tl.dot(pairs, k, of_q, input_precision=PRECISION)
        _put(grad_query, of_q, HEADS * KEYS, row, inside, head, keys, KEYS)
        of_k = tl.dot(tl.trans(pairs), q, of_k, input_precision=PRECISION)
        if DELTA:
            as_row = tl.dot(system, k, -growth[:, None] * reads, input_precision=PRECISION)
            as_column = tl.dot(tl.trans(system), betas[:, None] * k, input_precision=PRECISION)
            along = tl.sum(as_row * k, 1)
            by_beta, by_growth = by_beta + along, by_growth + betas * along - tl.sum(as_column * k, 1)
            of_k += betas[:, None] * as_row + as_column
        _put(grad_key, of_k, HEADS * KEYS, row, inside, head, keys, KEYS)
    by_g = tl.sum(tl.where(j >= i, by_growth[None, :], by_fade[None, :]), 1) + whole * by_whole
    tl.store(grad_g + row * HEADS + head, by_g, inside)
    tl.store(grad_beta + row * HEADS + head, by_beta, inside)


class _Launches:
    def __init__(self, recurrence: Recurrence) -> None:
        query, key, value, g, beta, self.initial, segments, self.is_delta = recurrence
        (_, self.heads, self.values), (_, key_heads, self.keys) = value.shape, key.shape
        self.chunks, self.trees, self.count = segments.chunks(g.device), segments.trees(g.device), segments.initial
        self.query_key = query, query.stride(0), key, key.stride(0)
        self.value, self.g_beta = (value, value.stride(0)), (g, beta)
        precision = "tf32" if value.dtype == torch.bfloat16 and torch.version.hip is None else dot_precision()
        self.sizes = {"HEADS": self.heads, "GROUP": self.heads // key_heads, "KEYS": self.keys, "PRECISION": precision}
        is_amd = describe(g.device).is_amd  # AMD's warps are twice as wide
        self.sizes |= {"num_warps": 4, "num_stages": 1} if is_amd else {"num_warps": 8, "num_stages": 1, "maxnreg": 255}
        self.tiles = {"VALUES": self.values, "KEY_BLOCK": max(16, next_power_of_2(self.keys)), "VALUE_BLOCK": _VALUES}
        self.ends = g.new_empty(len(segments.ends), self.heads, self.keys, self.values)
        scores = g.new_empty(len(self.chunks), self.heads, CHUNK, CHUNK)
        self.squares = scores, torch.empty_like(scores) if self.is_delta else None
        inputs = *self.squares, *self.query_key, g, beta, self.chunks
        _pairs_kernel[len(self.chunks), self.heads](*inputs, **self.sizes | {"num_warps": 2 if is_amd else 4})

    def by_tree(self, kernel: Any, first_head: int, heads: int, *args: Any) -> None:
        grid = len(self.trees) - 1, heads, cdiv(self.values, _VALUES)
        kernel[grid](*args, self.chunks, self.trees, first_head, **self.sizes, **self.tiles)

    def find_states(self, out: Tensor, starts: Tensor | None, first_head: int, heads: int) -> None:
        inputs = *self.squares, *self.query_key, *self.value, *self.g_beta, self.initial, self.count
        self.by_tree(_states_kernel, first_head, heads, out, starts, _non_empty(self.ends), *inputs)


def _non_empty(states: Tensor) -> Tensor:
    """Triton can't launch with an empty tensor, which has no address."""
    return states if len(states) else states.new_empty(4)


def forward(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    launches, out = _Launches(recurrence), recurrence.value.new_empty(recurrence.value.shape)
    launches.find_states(out, None, 0, launches.heads)
    return out, launches.ends


def backward(recurrence: Recurrence, grad: Tensor, grad_ends: Tensor) -> tuple[Tensor, ...]:
    (query, key, value, g, *_), run = recurrence, _Launches(recurrence)
    by_head = [g.new_empty(*key.shape[:2], run.heads // key.shape[1], run.keys) for _ in range(2)]
    grads = value.new_empty(value.shape), torch.empty_like(g), torch.empty_like(g)
    grad_slots = torch.cat((grad_ends.new_zeros(run.count, *grad_ends.shape[1:]), grad_ends))
    most = max(1, min(run.heads, _MOST_STATE_BYTES // (8 * len(run.chunks) * run.keys * run.values)))
    starts, grad_chunk_ends = (g.new_empty(len(run.chunks), most, run.keys, run.values) for _ in range(2))
    updates, grad_r = (g.new_empty(value.shape) for _ in range(2))
    for first in range(0, run.heads, most):
        heads = min(most, run.heads - first)
        run.find_states(updates, starts, first, heads)
        inputs: Any = grad, *run.squares, *run.query_key, *run.g_beta
        run.by_tree(_state_gradient_kernel, first, heads, grad_r, grad_chunk_ends, _non_empty(grad_slots), *inputs)
        inputs = grad, grad_r, grad_chunk_ends, updates, starts, run.squares[0], *run.query_key, *run.value, *run.g_beta
        _input_gradient_kernel[len(run.chunks), heads](
            *by_head, *grads, *inputs, run.chunks, first, **run.sizes, VALUES=run.values, DELTA=run.is_delta
        )
    return by_head[0].sum(2).to(query.dtype), by_head[1].sum(2).to(key.dtype), *grads, grad_slots[: run.count]
