"""Sums the gradients that several documents have for one shared key, in float32 and in a fixed order."""

import triton.language as tl
from torch import Tensor

from trainboost_kit.kernels.launching import cdiv, jit
from trainboost_padding_free.spans import COPIES, COPY_STARTS, Spans

_BLOCK = 1024


@jit("starts_at", "copies_at")
def _sum_copies_kernel(
    key_sums, value_sums, keys, values, table, starts_at, copies_at,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    key, value = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for index in range(tl.load(table + starts_at + row), tl.load(table + starts_at + row + 1)):
        copy = tl.load(table + copies_at + index).to(tl.int64)
        key += tl.load(keys + copy * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)
        value += tl.load(values + copy * VALUE_WIDTH + columns, columns < VALUE_WIDTH, other=0).to(tl.float32)
    tl.store(key_sums + row * WIDTH + columns, key, columns < WIDTH)
    tl.store(value_sums + row * VALUE_WIDTH + columns, value, columns < VALUE_WIDTH)


def sum_copies(keys: Tensor, values: Tensor, spans: Spans) -> tuple[Tensor, Tensor]:
    sums = keys.new_empty(spans.key_rows, *keys.shape[1:]), values.new_empty(spans.key_rows, *values.shape[1:])
    width, value_width = keys.shape[1:].numel(), values.shape[1:].numel()
    _sum_copies_kernel[spans.key_rows, cdiv(max(width, value_width), _BLOCK)](
        *(*sums, keys.contiguous(), values.contiguous()),
        *(spans.table(keys.device), spans.places[COPY_STARTS], spans.places[COPIES]),
        WIDTH=width,
        VALUE_WIDTH=value_width,
        BLOCK=_BLOCK,
        num_warps=2,
    )
    return sums
