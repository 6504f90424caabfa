"""The grouped products as one BLAS call for each expert, for GPUs on which Triton has no tensor cores.

They read `offsets` on the host. Given a copy that is there already, they never wait for the device.
"""

from itertools import pairwise

import torch
from torch import Tensor

from trainboost_kit.compat.torch import add_to_each
from trainboost_moe.operands import Epilogue, Groups


def product_into(x: Tensor, groups: Groups, weight: Tensor, epilogue: Epilogue, out: Tensor) -> Tensor:
    """The product's rows for these experts only, with no gate. A scatter gets a row for each slot, not yet summed."""
    (order, offsets, _, flow), (bias, low_rank, factor, scales, _) = groups, epilogue
    span, counts = _rows(offsets)
    rows = groups.sorted_rows(x, span)
    result = x.new_empty(len(rows), out.shape[1]) if flow == "scatter" else out[span]
    parts = result.split(counts)
    for part, left, right, count in zip(parts, rows.split(counts), weight.mT.unbind(), counts, strict=True):
        if count:
            torch.mm(left, right, out=part)
    if low_rank is not None and factor is not None:
        lefts = low_rank[span].split(counts)
        for part, left, right, count in zip(parts, lefts, factor.mT.unbind(), counts, strict=True):
            if count:
                part.addmm_(left, right)
    if bias is not None:
        add_to_each(parts, bias.unbind())
    if flow == "scatter":
        out[order[span]] = result if scales is None else result.mul_(scales[span, None])
    return out


def weight_grad(x: Tensor, groups: Groups, out: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
    """As `WEIGHT_GRAD` in products.py."""
    span, counts = _rows(groups.offsets)
    rows = groups.sorted_rows(x, span)
    is_direct = out.dtype == x.dtype and 1 in out.stride()[1:] and scale == 1
    result = out if is_direct else x.new_empty(out.shape)
    for part, left, right in zip(result.unbind(), other[span].t().split(counts, 1), rows.split(counts), strict=True):
        torch.mm(left, right, out=part)
    return out if is_direct else out.copy_(result).mul_(scale)


def _rows(offsets: Tensor) -> tuple[slice, list[int]]:
    bounds = offsets.tolist()
    return slice(bounds[0], bounds[-1]), [end - start for start, end in pairwise(bounds)]
