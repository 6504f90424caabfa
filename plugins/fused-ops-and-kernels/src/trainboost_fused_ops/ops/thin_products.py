"""The three matrix products of LoRA. In each, one side is only as wide as the rank.

`keep` is dropout's boolean mask over the wide side, or None. The dtype of `thin` is the one to multiply in.
"""

import torch
from torch import Tensor

from trainboost.kit.backends import Kernel
from trainboost.kit.ops import matmul, widen
from trainboost_fused_ops import native


def _masked(wide: Tensor, keep: Tensor | None) -> Tensor:
    return wide if keep is None else wide.where(keep, 0)


def _shrink(wide: Tensor, keep: Tensor | None, weight: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return matmul(_masked(wide, keep).to(dtype), weight.t().to(dtype)).mul_(scale)


def _expand(out: Tensor, addend: Tensor | None, thin: Tensor, keep: Tensor | None, weight: Tensor) -> Tensor:
    weight = weight.to(thin.dtype)
    if addend is not None and keep is None and out.dtype == thin.dtype == torch.float32:
        return torch.addmm(addend, thin, weight, out=out)
    update = _masked(matmul(thin, weight), keep)
    return out.copy_(update) if addend is None else torch.add(addend, update, out=out)


def _correlate(wide: Tensor, keep: Tensor | None, thin: Tensor) -> Tensor:
    return widen(matmul(thin.t(), _masked(wide, keep).to(thin.dtype)))


# [rows, rank] = scale (keep wide) weight^T, for a weight of [rank, width]
SHRINK = Kernel(
    _shrink,
    rows={0: 0, 1: 0},
    triton="trainboost_fused_ops.kernels.thin_products:shrink",
    native=(native.LIBRARY, native.shrink),
)
# out = addend + keep (thin weight); `out` is contiguous, and may be `addend` itself
EXPAND = Kernel(_expand, rows=dict.fromkeys(range(4), 0), triton="trainboost_fused_ops.kernels.thin_products:expand")
# [rank, width] = thin^T (keep wide)
CORRELATE = Kernel(
    _correlate,
    rows=dict.fromkeys(range(3), 0),
    triton="trainboost_fused_ops.kernels.thin_products:correlate",
    native=(native.LIBRARY, native.correlate),
)
