"""What the attention kernels share. Tokens count from their document's first query, so a prefix's are negative."""

from functools import cache
from math import e, log2
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.devices import Hardware, describe
from trainboost_kit.kernels.launching import next_power_of_2
from trainboost_kit.kernels.tensors import dot_precision
from trainboost_padding_free import spans
from trainboost_padding_free.settings import Settings

LOG2_E = tl.constexpr(log2(e))
_TILE, _TILE_FIELDS = tl.constexpr(spans.TILE), tl.constexpr(spans.TILE_FIELDS)


class Config(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """Each thread's limit on NVIDIA GPUs, where the assembler would choose badly."""


FORWARD, QUERY_GRADIENT, KEY_GRADIENT = range(3)
# For each head width, a config for each of those kernels.
_HOPPER = {
    64: (Config(128, 64, 8, 3, 128), Config(64, 64, 4, 3), Config(64, 64, 4, 3)),
    128: (Config(128, 64, 8, 3), Config(128, 64, 8, 3), Config(32, 128, 8, 3)),
    256: (Config(128, 32, 8, 2), Config(128, 16, 8, 3), Config(32, 32, 8, 2)),
}
_OTHERS = {
    64: (Config(128, 64, 8, 3), Config(128, 32, 8, 3), Config(32, 128, 8, 3)),
    128: (Config(128, 32, 8, 2), Config(64, 32, 4, 2), Config(32, 64, 8, 2)),
    256: (Config(64, 32, 8, 2), Config(32, 32, 8, 2), Config(16, 32, 8, 2)),
}
_AMD = {
    64: (Config(128, 64, 4, 2), Config(64, 32, 4, 2), Config(32, 64, 4, 2)),
    128: (Config(128, 32, 4, 2), Config(64, 32, 4, 2), Config(16, 64, 4, 2)),
    256: (Config(64, 32, 4, 2), Config(32, 16, 4, 1), Config(16, 32, 4, 1)),
}
_WITHOUT_TENSOR_CORES = {
    64: (Config(32, 32, 8, 2, 255),) * 3,
    128: (Config(16, 16, 8, 2, 255),) * 3,
    256: (Config(16, 16, 8, 2, 255), Config(16, 16, 8, 2, 255), Config(16, 8, 8, 2, 255)),  # a T4 shares only 64 KiB
}


def constants(kernel: int, query: Tensor, value: Tensor, settings: Settings) -> dict[str, Any]:
    """The compile-time arguments of `FORWARD`, `QUERY_GRADIENT` or `KEY_GRADIENT`."""
    precision = dot_precision() if query.dtype == torch.float32 else "ieee"
    shape, capped = query.shape[1:] + value.shape[1:], settings.softcap is not None
    return _constants(kernel, describe(query.device), query.dtype, shape, capped, precision)


@cache
def _constants(
    kernel: int, gpu: Hardware, dtype: torch.dtype, shape: tuple[int, ...], capped: bool, precision: str
) -> dict[str, Any]:
    heads, width, key_heads, value_width = shape
    table = _AMD if gpu.is_amd else _HOPPER if gpu.architecture == "sm90" else _OTHERS
    if dtype == torch.float32 or gpu.is_before_ampere:
        table = _WITHOUT_TENSOR_CORES
    config = table[max(64, next_power_of_2(max(width, value_width)))][kernel]
    return {
        "HEADS": heads,
        "GROUP": heads // key_heads,
        "WIDTH": width,
        "VALUE_WIDTH": value_width,
        "WIDTH_BLOCK": max(16, next_power_of_2(width)),
        "VALUE_BLOCK": max(16, next_power_of_2(value_width)),
        "CAPPED": capped,
        "PRECISION": precision,
        "QUERIES": config.queries,
        "KEYS": config.keys,
        "num_warps": config.warps,
        "num_stages": config.stages,
        **({"maxnreg": config.registers} if config.registers and not gpu.is_amd else {}),
    }


def scalars(settings: Settings) -> tuple[int, float, float]:
    """The window, the factor inside the soft cap's tanh, and the factor that then gives a score in base 2."""
    window = min(settings.window or 1 << 30, 1 << 30)
    if settings.softcap is None:
        return window, 1.0, settings.scale * LOG2_E.value
    return window, settings.scale / settings.softcap, settings.softcap * LOG2_E.value


def programs(documents: spans.Spans, section: int, heads: int, block: int) -> int:
    places = documents.places
    return (places[section + 1] - places[section]) // spans.TILE_FIELDS * (spans.TILE // block) * heads


@triton.jit
def find_block(tiles, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's head and first token, and the fields of its document."""
    block = tl.program_id(0) // HEADS
    tile = tiles + block // (_TILE // BLOCK) * _TILE_FIELDS
    first = tl.load(tile) + block % (_TILE // BLOCK) * BLOCK
    query_start, own_keys = tl.load(tile + 1).to(tl.int64), tl.load(tile + 3).to(tl.int64)
    return tl.program_id(0) % HEADS, first, query_start, tl.load(tile + 2), own_keys, tl.load(tile + 4)


@triton.jit
def key_ranges(first, queries, prefix, window, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """The bounds of three runs of keys: in the prefix or at the window's edge, unmasked, and on the diagonal."""
    diagonal = first // KEYS * KEYS
    lowest = tl.maximum(-prefix, first - window + 1)
    start = diagonal - tl.cdiv(tl.maximum(diagonal - lowest, 0), KEYS) * KEYS
    whole = tl.minimum(diagonal, tl.cdiv(tl.maximum(first + QUERIES - window, 0), KEYS) * KEYS)
    return start, whole, diagonal, tl.minimum(first + QUERIES, queries)


@triton.jit
def load_rows(starts, inside, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One head of each of some tokens."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, inside[:, None] & (columns < WIDTH), other=0)


@triton.jit
def stream_rows(starts, inside, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The same inside a loop, where each mask costs time. `inside` is None if all the tokens exist."""
    columns = tl.arange(0, BLOCK)[None, :]
    if inside is None and WIDTH == BLOCK:
        rows = tl.load(starts[:, None] + columns)
    elif inside is None:
        rows = tl.load(starts[:, None] + columns, columns < WIDTH, other=0)
    elif WIDTH == BLOCK:
        rows = tl.load(starts[:, None] + columns, inside[:, None], other=0)
    else:
        rows = tl.load(starts[:, None] + columns, inside[:, None] & (columns < WIDTH), other=0)
    return rows


@triton.jit
def store_rows(starts, rows, inside, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    tl.store(starts[:, None] + columns, rows, inside[:, None] & (columns < WIDTH))


@triton.jit
def load_keys(
    heads, stride, sources, own_row, column, queries, prefix,
    PART: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A block of keys or values, from the given part of `key_ranges`."""
    steps = tl.arange(0, KEYS)
    if PART == 0:
        inside = column + steps >= -prefix
        source = tl.load(sources + column + steps, inside, other=0)
        rows = stream_rows(heads + source.to(tl.int64) * stride, inside, WIDTH, BLOCK)
    elif PART == 1:
        rows = stream_rows(heads + (own_row + column) * stride + steps * stride, None, WIDTH, BLOCK)
    else:
        rows = stream_rows(heads + (own_row + column) * stride + steps * stride, column + steps < queries, WIDTH, BLOCK)
    return rows


@triton.jit
def is_visible(query, key, prefix, window):
    return (key <= query) & (key >= tl.maximum(-prefix, query - window + 1))


@triton.jit
def dot_scores(left, right, inner, CAPPED: tl.constexpr, PRECISION: tl.constexpr):
    """`left @ right.T`, or under a cap, the tanh of that times `inner`."""
    x = tl.dot(left, tl.trans(right), input_precision=PRECISION)
    if CAPPED:
        if left.dtype == tl.float32:  # near zero, the short form loses digits that a large cap would magnify
            x *= inner
            square = x * x
            series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
            x = tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
        else:
            x = 1 - 2 / (tl.exp2(x * (inner * (2 * LOG2_E))) + 1)
    return x
