"""Matrix products in which each row has its expert's weight. See routing.py for `order` and `offsets`.

A tensor has a row for each token, or else is sorted: its row i belongs to slot `order[i]`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, Self

import torch
from torch import Tensor

from trainboost_kit.contracts.experts import PackedStack
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import matmul, widen
from trainboost_moe import native
from trainboost_moe.ops import looped
from trainboost_moe.ops.gate import Gate

Flow = Literal["gather", "stay", "scatter"]
"""From tokens to sorted rows; between sorted rows; or from sorted rows to each token's sum."""


@dataclass(frozen=True)
class PackedWeight:
    """Stands for a frozen `[experts, outputs, inputs]` tensor. An expert is dense only while it is in use."""

    read: Callable[[int], Tensor]
    shape: tuple[int, int, int]
    is_transposed: bool = False
    stack: PackedStack | None = None
    """The same weight, if several experts can be decoded at once."""
    dtype: torch.dtype = torch.float32
    """What `stack` is decoded to."""

    @classmethod
    def of(cls, stack: PackedStack, dtype: torch.dtype) -> Self:
        return cls(lambda expert: stack.decode(slice(expert, expert + 1), dtype)[0], stack.shape, False, stack, dtype)

    def __getitem__(self, expert: int) -> Tensor:
        return self.read(expert).t() if self.is_transposed else self.read(expert)

    def group(self, experts: slice, offsets: Tensor) -> Tensor:
        """Dense, apart from those of the experts to which their `offsets` give no rows."""
        assert self.stack is not None
        dense = self.stack.decode(experts, self.dtype, offsets)
        return dense.mT if self.is_transposed else dense

    @property
    def mT(self) -> Self:
        experts, outputs, inputs = self.shape
        return replace(self, shape=(experts, inputs, outputs), is_transposed=not self.is_transposed)


def _product(
    x: Tensor,
    order: Tensor,
    offsets: Tensor,
    top_k: int,
    flow: Flow,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    thin: Tensor | None = None,
    wide: Tensor | None = None,
    scales: Tensor | None = None,
    gate: Gate | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`x weight[e]^T + bias[e] + thin wide[e]^T`. Sorted `scales` weigh what is scattered.

    With a `gate`, it gives the gated result too.
    """
    rows = x[order // top_k] if flow == "gather" else x
    out = x.new_empty(len(order), weight.shape[1])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if start < end:
            addend = None if bias is None else bias[expert]
            if thin is not None and wide is not None:
                addend = matmul(widen(thin[start:end]), wide[expert].t(), addend)
            out[start:end] = matmul(rows[start:end], weight[expert].t(), addend)
    if flow == "scatter":
        weighted = widen(out) if scales is None else out * scales[:, None]
        return weighted[order.argsort()].unflatten(0, (-1, top_k)).sum(1).to(x.dtype)
    return out if gate is None else (out, gate.apply(out))


def _outer(
    x: Tensor, order: Tensor, offsets: Tensor, top_k: int, flow: Flow, out: Tensor, other: Tensor, scale: float = 1.0
) -> Tensor:
    """Fills `out[e]` with `scale other^T x` over expert e's rows, which is a weight's gradient. `other` is sorted."""
    rows = x[order // top_k] if flow == "gather" else x
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        out[expert] = scale * widen(matmul(other[start:end].t(), rows[start:end]))
    return out


def _few_rows(by_expert: tuple[int, ...], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the first-use check: up to 37 tokens, spread unevenly over the first two experts.

    Of the tensors after `flow`, those at the places `by_expert` have a row for each expert, and the rest are sorted.
    """
    x, order, offsets, top_k, flow, *others = args
    experts, rows = min(2, len(offsets) - 1), min(37 * top_k, len(order))
    order = torch.arange(rows, dtype=order.dtype, device=order.device).roll(1)
    offsets = offsets.new_tensor([0, *[rows // 3] * (experts - 1), rows])
    others = [
        each[: experts if place in by_expert else rows] if isinstance(each, Tensor) else each
        for place, each in enumerate(others)
    ]
    return x[: rows // top_k if flow == "gather" else rows], order, offsets, top_k, flow, *others


def _kernels(module: str) -> tuple[Kernel[..., Any], Kernel[..., Tensor]]:
    name = f"trainboost_moe.kernels.{module}"
    return (
        Kernel(
            _product,
            rows=partial(_few_rows, (0, 1, 3)),
            triton=f"{name}:product",
            native=(native.LIBRARY, native.product),
            multiplies=True,
        ),
        Kernel(
            _outer,
            rows=partial(_few_rows, (0,)),
            triton=f"{name}:outer",
            native=(native.LIBRARY, native.outer),
            multiplies=True,
        ),
    )


PRODUCT, OUTER = _kernels("grouped")
SPARSE_PRODUCT, SPARSE_OUTER = _kernels("sparse")
FILL: Kernel[..., Tensor] = Kernel(
    looped.fill, rows=partial(_few_rows, (0, 1, 3)), triton="trainboost_moe.kernels.grouped:fill", multiplies=True
)
PACKED_PRODUCT: Kernel[..., Any] = Kernel(_product, rows={}, native=(native.LIBRARY, native.product))
