"""`x @ W` for a matrix W on disk, a tile of its stored rows at a time.

If those rows are W's columns, as in a linear layer's forward, each tile gives some columns of the result. If they are
W's rows, as in its backward, each tile adds a term to the whole result.
"""

from dataclasses import replace

import torch
from torch import Tensor

from trainboost_kit.kernels import few_rows, int16
from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.kernels.tensors import is_emulated, uses_int16
from trainboost_streaming.ops.view import DiskView

# With few rows, a CPU spends its time moving the upcast tile. So a kernel upcasts in registers, or tiles fit the cache.
_CACHED_BYTES = 2 << 20
_STORED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def can_tile(weight: DiskView) -> bool:
    layout, reader = weight.layout, weight.reader
    rows = layout if layout.is_contiguous() else layout.t()
    row_bytes = rows.shape[1] * max(layout.itemsize, weight.dtype.itemsize // 2)
    return rows.is_contiguous() and layout.numel() > 0 and row_bytes <= reader.block_bytes


def product(x: Tensor, weight: DiskView, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`out` may be float32, if `x` has 16 bits."""
    shape = (len(x), weight.layout.shape[1])
    weight.reader.make_room(0 if out is not None else shape[0] * shape[1] * x.itemsize)
    result = x.new_empty(*shape) if out is None else out if out.shape == shape else out.resize_(shape)
    x = x if x.stride(1) == 1 and x.stride(0) > 0 else x.contiguous()  # or every tile's product would copy it
    has_few_rows = x.is_cpu and 0 < len(x) <= few_rows.MOST_ROWS
    spare_threads = weight.reader.spare_threads(has_few_rows and weight.stored.resident is None)
    stored, is_by_terms = replace(weight, layout=weight.layout.t()), weight.layout.is_contiguous()
    addend = addend if addend is None else addend.expand(shape)

    def dots(rows: slice, tile: Tensor) -> None:
        layer = few_rows.Layer(tile, None if addend is None else addend[:, rows].contiguous())
        parts = few_rows.multiply(x, [layer], spare_threads)
        assert parts is not None
        result[:, rows] = parts[0]

    def columns(rows: slice, tile: Tensor) -> None:
        _multiply(x, tile.t(), None if addend is None else addend[:, rows], result[:, rows])

    is_exact = weight.layout.dtype in _STORED_DTYPES and weight.casts in ((), (torch.float32,))
    if has_few_rows and is_exact and not is_by_terms and runs_native(int16.LIBRARY, x.device, {x.dtype}):
        weight.reader.streamed.backend = weight.reader.resident.backend = "native"
        replace(stored, casts=()).each_tile(dots)
    elif is_emulated(x.dtype, x.device) and not uses_int16(x.dtype, x.device):
        result.copy_(product(x.float(), weight.cast(torch.float32), addend if addend is None else addend.float()))
    elif is_by_terms:
        _by_terms(x, weight, addend, result, _CACHED_BYTES if has_few_rows else None)
    else:
        stored.each_tile(columns, _CACHED_BYTES if has_few_rows else None)
    return result


def _by_terms(x: Tensor, weight: DiskView, addend: Tensor | None, result: Tensor, most_bytes: int | None) -> None:
    total = result if result.itemsize >= 4 else torch.empty_like(result, dtype=torch.float32)
    total.zero_() if addend is None else total.copy_(addend)
    weight.each_tile(lambda rows, tile: _multiply(x[:, rows], tile, total, total), most_bytes)
    result.copy_(total)


def _multiply(x: Tensor, tile: Tensor, addend: Tensor | None, out: Tensor) -> None:
    """In float32 it isn't the kit's `matmul`, since oneDNN would copy the tile, outside the budget."""
    if uses_int16(x.dtype, x.device):
        int16.product(x, tile, addend, out)
    elif out.dtype != x.dtype:
        out.copy_(x @ tile) if addend is None else torch.add(addend, x @ tile, out=out)
    elif addend is None:
        torch.mm(x, tile, out=out)
    else:
        torch.addmm(addend, x, tile, out=out)
