"""A strided view of stored bytes, and the ways to read it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from trainboost_kit.models.weights_files import Span
from trainboost_streaming.ops.reader import BlockReader, Request, fill, new_bytes
from trainboost_streaming.ops.stored import StoredBytes

_MOST_SPANS = 1 << 16


@dataclass(frozen=True)
class DiskView:
    reader: BlockReader
    stored: StoredBytes
    layout: Tensor
    """On the meta device: the shape, strides and offset, and the dtype on disk."""
    casts: tuple[torch.dtype, ...] = ()
    """The dtypes that the values pass through once they are read."""

    @property
    def dtype(self) -> torch.dtype:
        return self.casts[-1] if self.casts else self.layout.dtype

    def cast(self, dtype: torch.dtype) -> Self:
        dtypes = [self.layout.dtype, *self.casts]
        if (
            len(dtypes) > 1
            and dtypes[-2].itemsize == 2
            and dtypes[-2].is_floating_point
            and dtypes[-1] == torch.float32
        ):
            dtypes.pop()  # a cast from 16 bits to float32 is exact, so it can be skipped
        return replace(self, casts=tuple(dtypes[1:] if dtypes[-1] == dtype else [*dtypes[1:], dtype]))

    def read(self) -> Tensor:
        """All the values, in memory of their own."""
        layout, count = self.layout, self._extent()
        self.reader.make_room(count * self.dtype.itemsize)
        flat = new_bytes(count * self.dtype.itemsize, self.reader.device).view(self.dtype)
        self._each_piece(count, 1, lambda at, values: fill(flat, at, self._rounded(values)))
        return flat.as_strided(layout.shape, layout.stride())

    def each_tile(self, use: Callable[[slice, Tensor], None], most_bytes: int | None = None) -> None:
        """Call `use` with some rows of this contiguous matrix at a time. Their memory is reused afterwards."""
        width, dtype, scratch = self.layout.shape[1], self.dtype, self.reader.scratch
        height = max(1, min(most_bytes or len(scratch), len(scratch)) // (width * dtype.itemsize))

        def split(at: int, values: Tensor) -> None:
            first = at // width
            for tile in values.view(-1, width).split(height if self.casts else len(values)):
                if self.casts:
                    room = scratch[: tile.numel() * dtype.itemsize].view(dtype).view(tile.shape)
                    tile = room.copy_(self._rounded(tile))
                use(slice(first, first + len(tile)), tile)
                first += len(tile)

        self._each_piece(self.layout.numel(), width, split)

    def rows(self, indices: Tensor) -> Tensor:
        """Some rows of this contiguous matrix. No others are read."""
        (count, width), dtype = self.layout.shape, self.layout.dtype
        start, row_bytes = self._first_byte(), width * dtype.itemsize
        wanted, places = indices.cpu().unique(return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < count:
            raise IndexError(f"Token ids must be from 0 to {count - 1}, but they run from {wanted[0]} to {wanted[-1]}.")
        if (resident := self.stored.resident) is not None:
            self.reader.resident.calls += 1
            found = resident[start : start + count * row_bytes].view(count, row_bytes)[wanted]
        else:
            self.reader.streamed.calls += 1
            found = torch.empty(len(wanted), row_bytes, dtype=torch.uint8, device="cpu")
            for row, index in zip(found, wanted.tolist(), strict=True):
                self.stored.read_into(start + index * row_bytes, row)
        return self._rounded(found.to(self.reader.device).view(dtype)).to(self.dtype)[places]

    def _first_byte(self) -> int:
        return int(self.layout.storage_offset()) * self.layout.itemsize

    def _extent(self) -> int:
        """The number of stored elements from the view's first to its last."""
        steps = zip(self.layout.shape, self.layout.stride(), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self.layout.numel() else 0

    def _rounded(self, values: Tensor) -> Tensor:
        """All casts but the last, which the copy to the values' destination makes."""
        for dtype in self.casts[:-1]:
            values = values.to(dtype)
        return values

    def _each_piece(self, count: int, multiple: int, use: Callable[[int, Tensor], None]) -> None:
        dtype, start = self.layout.dtype, self._first_byte()
        unit = multiple * dtype.itemsize
        request = Request(self.stored, start, start + count * dtype.itemsize, self.reader.block_bytes // unit * unit)
        self.reader.each_block(request, lambda at, data: use(at // dtype.itemsize, data.view(dtype)))


def joined(views: Sequence[DiskView], dim: int) -> DiskView | None:
    """`torch.cat`, if the result is a list of spans. Nothing is read."""
    first = views[0]
    layout = torch.cat([view.layout for view in views], dim).contiguous()
    runs = math.prod(layout.shape[:dim])
    is_alike = all((view.layout.dtype, view.casts) == (layout.dtype, first.casts) for view in views)
    if not is_alike or not all(view.layout.is_contiguous() for view in views) or runs * len(views) > _MOST_SPANS:
        return None
    spans: list[Span] = []
    for run in range(runs):
        for view in views:
            size = view.layout.nbytes // runs
            spans += view.stored.spans(view._first_byte() + run * size, view._first_byte() + (run + 1) * size)
    return replace(first, stored=StoredBytes(spans), layout=layout)
