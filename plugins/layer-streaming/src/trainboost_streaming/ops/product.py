"""`x @ W` for a matrix W on disk, a tile of its stored rows at a time.

If those rows are W's columns, as in a linear layer's forward, each tile gives some columns of the result. If they are
W's rows, as in its backward, each tile adds a term to the whole result.
"""

from dataclasses import replace

import torch
from torch import Tensor

from trainboost_kit.kernels.backends import Kernel, Native, runs_native
from trainboost_streaming import native
from trainboost_streaming.ops.view import DiskView

# With few rows, a CPU spends its time moving the upcast tile. So a kernel upcasts in registers, or tiles fit the cache.
_FEW_ROWS, _CACHED_BYTES = 16, 2 << 20


def _upcast_product(out: Tensor, x: Tensor, bits: Tensor, is_bfloat16: bool, is_streaming: bool) -> Tensor:
    """`x W^T` in float32, for the `bits` of a 16-bit W. While streaming, a core is left to the reader."""
    return out.copy_(x @ bits.view(torch.bfloat16 if is_bfloat16 else torch.float16).float().t())


UPCAST_PRODUCT = Kernel(_upcast_product, Native(native.LIBRARY, native.upcast_product), rows={0: 0, 1: 0})


def can_tile(weight: DiskView) -> bool:
    layout, reader = weight.layout, weight.reader
    rows = layout if layout.is_contiguous() else layout.t()
    row_bytes = rows.shape[1] * max(layout.itemsize, weight.dtype.itemsize // 2)
    return rows.is_contiguous() and layout.numel() > 0 and row_bytes <= reader.block_bytes


def product(x: Tensor, weight: DiskView, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    shape = (len(x), weight.layout.shape[1])
    weight.reader.make_room(0 if out is not None else shape[0] * shape[1] * x.itemsize)
    result = x.new_empty(*shape) if out is None else out if out.shape == shape else out.resize_(shape)
    most_bytes = _CACHED_BYTES if x.is_cpu and len(x) <= _FEW_ROWS else None
    x = x if x.stride(1) == 1 and x.stride(0) > 0 else x.contiguous()  # or every tile's product would copy it
    if weight.layout.is_contiguous():
        return _by_terms(x, weight, addend, result, most_bytes)

    def columns(rows: slice, tile: Tensor) -> None:
        if addend is None:
            torch.mm(x, tile.t(), out=result[:, rows])
        else:
            torch.addmm(addend.expand(shape)[:, rows], x, tile.t(), out=result[:, rows])

    def upcast_columns(rows: slice, tile: Tensor) -> None:
        bits, is_bfloat16 = tile.view(torch.int16), tile.dtype == torch.bfloat16
        part = UPCAST_PRODUCT(x.new_empty(len(x), len(tile)), x, bits, is_bfloat16, is_streaming)
        result[:, rows] = part if addend is None else part.add_(addend.expand(shape)[:, rows])

    stored, is_streaming = replace(weight, layout=weight.layout.t()), weight.stored.resident is None
    is_upcast = stored.layout.dtype in (torch.bfloat16, torch.float16) and stored.casts == (torch.float32,)
    if most_bytes and is_upcast and runs_native(native.LIBRARY, x.device, {x.dtype}):
        replace(stored, casts=()).each_tile(upcast_columns)
    else:
        stored.each_tile(columns, most_bytes)
    return result


def _by_terms(x: Tensor, weight: DiskView, addend: Tensor | None, result: Tensor, most_bytes: int | None) -> Tensor:
    total = result if x.itemsize >= 4 else torch.empty_like(result, dtype=torch.float32)

    def term(rows: slice, tile: Tensor) -> None:
        if total is result:
            total.addmm_(x[:, rows], tile)
        else:
            total.add_(x[:, rows] @ tile)

    total.zero_() if addend is None else total.copy_(addend)
    weight.each_tile(term, most_bytes)
    return result.copy_(total)
