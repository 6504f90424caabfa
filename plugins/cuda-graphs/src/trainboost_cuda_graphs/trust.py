"""A graph freezes Python's numbers and branches, so it is compared with an eager run on another batch before use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainboost_cuda_graphs.pool import CaptureFailed
from trainboost_kit.kernels.tensors import product_dtype
from trainboost_kit.patching.parity import TOLERANCE, relative_errors


def compare(replayed: Sequence[Tensor], eager: Sequence[Tensor]) -> None:
    """Both ran the same kernels, so they may differ only as atomic sums do: by a rounding or two."""
    if all(map(torch.equal, replayed, eager)):
        return
    tolerance = max([TOLERANCE, *(2 * torch.finfo(product_dtype(each)).eps for each in eager)])
    named = ({str(index): each for index, each in enumerate(tensors)} for tensors in (replayed, eager))
    if max(relative_errors(*named).values()) > tolerance:
        raise CaptureFailed("its graph differs from an eager run on another batch")
