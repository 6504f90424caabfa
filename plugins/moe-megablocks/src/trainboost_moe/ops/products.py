"""Matrix products in which each row has its expert's weight. operands.py describes their arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from trainboost_kit.contracts.frozen import WeightStack
from trainboost_kit.kernels.backends import CUBLAS, Kernel, Native, Triton
from trainboost_kit.kernels.tensors import matmul, widen
from trainboost_moe import native
from trainboost_moe.operands import Epilogue, Groups
from trainboost_moe.ops import looped


class StreamedStack(NamedTuple):
    """Stands in for a `WeightStack` where experts are read one at a time, as from a disk. It takes slices of one."""

    read: Callable[[int, torch.dtype], Tensor]
    shape: tuple[int, int, int]

    def dequantize(self, dtype: torch.dtype, experts: slice = slice(1), offsets: Tensor | None = None) -> Tensor:
        return self.read(experts.start, dtype)[None]


@dataclass(frozen=True)
class LazyWeight:
    """A `WeightStack` that is indexed and transposed like a tensor. An expert is dense only while it is in use."""

    stack: WeightStack
    dtype: torch.dtype
    shape: tuple[int, int, int]
    is_transposed: bool = False

    def __getitem__(self, expert: int) -> Tensor:
        return self.dense(slice(expert, expert + 1))[0]

    def dense(self, experts: slice, offsets: Tensor | None = None) -> Tensor:
        """Those experts' weights. Any to which `offsets` gives no rows may be left unwritten."""
        weights = self.stack.dequantize(self.dtype, experts, offsets)
        return weights.mT if self.is_transposed else weights

    @property
    def is_in_memory(self) -> bool:
        return not isinstance(self.stack, StreamedStack)

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        """`x self[expert]^T`, for a weight that `is_in_memory`. A CPU decodes it as it multiplies."""
        return self.stack.matmul(x, expert) if self.is_transposed else self.stack.matmul_t(x, expert)

    @property
    def mT(self) -> Self:
        experts, outputs, inputs = self.shape
        return replace(self, shape=(experts, inputs, outputs), is_transposed=not self.is_transposed)


def _product(x: Tensor, groups: Groups, weight: Tensor | LazyWeight, epilogue: Epilogue) -> Any:
    """`x weight[e]^T` for each expert e's rows, and then the epilogue."""
    (order, offsets, top_k, flow), (bias, low_rank, factor, scales, gate) = groups, epilogue
    rows, out = groups.sorted_rows(x), x.new_empty(len(order), weight.shape[1])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end:
            addend = None if bias is None else bias[expert]
            if low_rank is not None and factor is not None:
                addend = matmul(widen(low_rank[start:end]), factor[expert].t(), addend)
            out[start:end] = matmul(rows[start:end], weight[expert].t(), addend)
    if flow == "scatter":
        weighted = widen(out) if scales is None else out * scales[:, None]
        return weighted[order.argsort()].unflatten(0, (-1, top_k)).sum(1).to(x.dtype)
    return out if gate is None else (out, gate.apply(out))


def _weight_grad(x: Tensor, groups: Groups, out: Tensor, other: Tensor, scale: float = 1.0) -> Tensor:
    """Fills `out[e]` with `scale other^T x` over expert e's rows. `other` is sorted."""
    rows = groups.sorted_rows(x)
    for expert, (start, end) in enumerate(pairwise(groups.offsets.tolist())):
        out[expert] = scale * widen(matmul(other[start:end].t(), rows[start:end]))
    return out


def _sample(x: Tensor, groups: Groups, tokens: int) -> tuple[Tensor, Groups]:
    """For a first-use check: that many tokens, spread unevenly over the first two experts."""
    (order, offsets, top_k, flow), slots = groups, tokens * groups.top_k
    order = torch.arange(slots, dtype=order.dtype, device=order.device).roll(1)
    offsets = offsets.new_tensor([0, slots // 3, slots] if len(offsets) > 2 else [0, slots])
    return _with_rows(x, tokens if flow == "gather" else slots), Groups(order, offsets, top_k, flow)


def _with_rows(tensor: Any, rows: int) -> Any:
    """Uninitialised, since the check draws its own values."""
    return None if tensor is None else tensor.new_empty_strided((rows, *tensor.shape[1:]), tensor.stride())


def _product_sample(args: tuple[Any, ...]) -> tuple[Any, ...]:
    x, groups, weight, (bias, low_rank, factor, scales, gate), *out = args
    x, groups = _sample(x, groups, min(37, len(groups.order) // groups.top_k))
    slots = len(groups.order)
    bias, factor = (None if each is None else each[:2] for each in (bias, factor))
    epilogue = Epilogue(bias, _with_rows(low_rank, slots), factor, _with_rows(scales, slots), gate)
    return x, groups, weight[:2], epilogue, *(each[:slots] for each in out)


def _weight_grad_sample(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """One expert gets more tiles of rows than the kernel's pipeline has stages."""
    x, groups, out, other, *scale = args
    x, groups = _sample(x, groups, (500 if x.itemsize == 2 else 80) // groups.top_k + 1)
    return x, groups, out[:2], _with_rows(other, len(groups.order)), *scale


class _Stk(Triton):
    checks_each_binary = False  # stk launches its own kernels


_GROUPED, _SPARSE = "trainboost_moe.kernels.grouped", "trainboost_moe.kernels.sparse"
_CPU_PRODUCT, _CPU_WEIGHT_GRAD = Native(native.LIBRARY, native.product), Native(native.LIBRARY, native.weight_grad)

PRODUCT = Kernel(_product, Triton(f"{_GROUPED}:product"), _CPU_PRODUCT, rows=_product_sample)
SPARSE_PRODUCT = Kernel(_product, _Stk(f"{_SPARSE}:product"), _CPU_PRODUCT, rows=_product_sample)
LAZY_PRODUCT = Kernel(_product, _CPU_PRODUCT, rows={})
PRODUCT_INTO = Kernel(looped.product_into, CUBLAS, Triton(f"{_GROUPED}:product_into"), rows=_product_sample)
WEIGHT_GRAD = Kernel(_weight_grad, Triton(f"{_GROUPED}:weight_grad"), _CPU_WEIGHT_GRAD, rows=_weight_grad_sample)
SPARSE_WEIGHT_GRAD = Kernel(_weight_grad, _Stk(f"{_SPARSE}:weight_grad"), _CPU_WEIGHT_GRAD, rows=_weight_grad_sample)
