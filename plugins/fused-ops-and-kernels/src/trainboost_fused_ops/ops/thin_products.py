"""LoRA's matrix products, in which one side is only as wide as the rank. Each takes several adapters of one rank.

Arguments are tuples with an entry for each product, and every tensor is contiguous. A `keep` is dropout's boolean mask
over the wide side, or None. The dtype of the thin tensors is the one to multiply in.
"""

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul, widen

Tensors = tuple[Tensor, ...]
Masks = tuple[Tensor | None, ...]

_KERNELS = "trainboost_fused_ops.kernels.thin_products"


def _masked(wide: Tensor, keep: Tensor | None) -> Tensor:
    return wide if keep is None else wide.where(keep, 0)


def add_update(out: Tensor, addend: Tensor | None, thin: Tensor, keep: Tensor | None, factor: Tensor) -> Tensor:
    """`out = addend + keep (thin factor)`"""
    if keep is None and out.dtype == thin.dtype and (addend is None or addend.dtype == out.dtype):
        return matmul(thin, factor.to(thin.dtype), addend, out)
    update = _masked(matmul(thin, factor.to(thin.dtype)), keep)
    return out.copy_(update) if addend is None else torch.add(addend, update, out=out)


def _shrink(
    wides: Tensors, keeps: Masks, factors: Tensors, scales: tuple[float, ...], is_b: bool, dtype: torch.dtype
) -> Tensors:
    return tuple(
        matmul(_masked(wide, keep).to(dtype), (factor if is_b else factor.t()).to(dtype), scale=scale)
        for wide, keep, factor, scale in zip(wides, keeps, factors, scales, strict=True)
    )


def _expand(outs: Tensors, addends: Tensors, thins: Tensors, lora_bs: Tensors) -> Tensors:
    for out, addend, thin, lora_b in zip(outs, addends, thins, lora_bs, strict=True):
        add_update(out, addend, thin, None, lora_b.t())
    return outs


def _expand_sum(out: Tensor, addend: Tensor | None, thins: Tensors, keeps: Masks, lora_as: Tensors) -> Tensor:
    if len(thins) > 1 and all(keep is None for keep in keeps):  # one pass serves them all
        return add_update(out, addend, torch.cat(thins, 1), None, torch.cat(lora_as))
    for thin, keep, lora_a in zip(thins, keeps, lora_as, strict=True):
        addend = add_update(out, addend, thin, keep, lora_a)
    return out


def _correlate(wides: Tensors, keeps: Masks, thins: Tensors) -> Tensors:
    products = (
        widen(matmul(thin.t(), _masked(wide, keep).to(thin.dtype)))
        for wide, keep, thin in zip(wides, keeps, thins, strict=True)
    )
    return tuple(each.t().contiguous() if i % 2 else each for i, each in enumerate(products))


# thin = scale (keep wide) A^T, or with `is_b`, scale (keep wide) B
SHRINK = Kernel(
    _shrink, rows={0: 0, 1: 0}, triton=f"{_KERNELS}:shrink", native=(native.LIBRARY, native.shrink), multiplies=True
)
# out = addend + thin B^T; an `out` may be its `addend`
EXPAND = Kernel(
    _expand,
    rows=dict.fromkeys(range(3), 0),
    triton=f"{_KERNELS}:expand",
    native=(native.LIBRARY, native.expand),
    multiplies=True,
)
# out = addend + the sum of keep (thin A); `out` may be `addend`
EXPAND_SUM = Kernel(
    _expand_sum,
    rows=dict.fromkeys(range(4), 0),
    triton=f"{_KERNELS}:expand_sum",
    native=(native.LIBRARY, native.expand_sum),
    multiplies=True,
)
# thin^T (keep wide), in at least float32. Results alternate between the shape of A and that of B.
CORRELATE = Kernel(
    _correlate,
    rows=dict.fromkeys(range(3), 0),
    triton=f"{_KERNELS}:correlate",
    native=(native.LIBRARY, native.correlate),
    multiplies=True,
)
