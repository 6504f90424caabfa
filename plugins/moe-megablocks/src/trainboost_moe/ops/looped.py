"""The grouped products as one BLAS call for each expert, for GPUs on which Triton has no tensor cores.

They read `offsets` on the host. Given a copy that is there already, they never wait for the device.
"""

from itertools import pairwise

import torch
from torch import Tensor

from trainboost_kit.compat.torch import add_to_each


def fill(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    flow: str,
    weight: Tensor,
    bias: Tensor | None,
    thin: Tensor | None,
    wide: Tensor | None,
    scales: Tensor | None,
    out: Tensor,
) -> Tensor:
    """As `_product` in products.py, but it writes only these experts' rows, and leaves a scatter's slots unsummed."""
    span, counts = _rows(offsets)
    rows = x.index_select(0, order[span] // top_k) if flow == "gather" else x[span]
    result = x.new_empty(len(rows), out.shape[1]) if flow == "scatter" else out[span]
    parts = result.split(counts)
    for part, left, right, count in zip(parts, rows.split(counts), weight.mT.unbind(), counts, strict=True):
        if count:
            torch.mm(left, right, out=part)
    if thin is not None and wide is not None:
        for part, left, right, count in zip(parts, thin[span].split(counts), wide.mT.unbind(), counts, strict=True):
            if count:
                part.addmm_(left, right)
    if bias is not None:
        add_to_each(parts, bias.unbind())
    if flow == "scatter":
        out[order[span]] = result if scales is None else result.mul_(scales[span, None])
    return out


def outer(
    x: Tensor, order: Tensor, offsets: Tensor, top_k: int, flow: str, out: Tensor, other: Tensor, scale: float = 1.0
) -> Tensor:
    """As `_outer` in products.py."""
    span, counts = _rows(offsets)
    rows = x.index_select(0, order[span] // top_k) if flow == "gather" else x[span]
    is_direct = out.dtype == x.dtype and 1 in out.stride()[1:] and scale == 1
    result = out if is_direct else x.new_empty(out.shape)
    for part, left, right in zip(result.unbind(), other[span].t().split(counts, 1), rows.split(counts), strict=True):
        torch.mm(left, right, out=part)
    return out if is_direct else out.copy_(result).mul_(scale)


def _rows(offsets: Tensor) -> tuple[slice, list[int]]:
    bounds = offsets.tolist()
    return slice(bounds[0], bounds[-1]), [end - start for start, end in pairwise(bounds)]
