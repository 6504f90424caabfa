"""Takes a head's gradients a chunk of rows at a time. With G = d result / d logits for a chunk:

d hidden = G W        d W = G^T hidden        d bias = sum over rows of G
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops.ops.scores import checked_transform
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.contracts.frozen import DenseWeight, WeightFormat
from trainboost_kit.contracts.recomputation import logit_bytes
from trainboost_kit.kernels.tensors import PLAIN_TENSORS, as_rows, is_emulated, matmul, uses_int16, widen


class Head(NamedTuple):
    """An LM head. See scores.py for what `scale` and `softcap` do to its logits."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def at(self, temperature: float) -> "Head":
        """The head that also divides its logits by `temperature`."""
        softcap = None if self.softcap is None else self.softcap / temperature
        return Head(self.weight, self.bias, self.scale / temperature, softcap)

    def for_products_in(self, dtype: torch.dtype) -> "Head":
        """With its weight cast once for all chunks, where a product needs that."""
        return self if self.packed(dtype) else self._replace(weight=DenseWeight(self.weight).operand(dtype))

    def packed(self, dtype: torch.dtype) -> WeightFormat | None:
        """A packed head's weight, if products in `dtype` read it as it is stored."""
        return getattr(self.weight, "packed", None) if uses_int16(dtype, self.weight.device) else None

    def checked(self) -> "Head":
        return Head(self.weight, self.bias, *checked_transform(self.scale, self.softcap))


class Wanted(NamedTuple):
    """Which gradients a sweep takes. The bias's comes with the weight's."""

    hidden: bool
    weight: bool


class HeadGradients(NamedTuple):
    """In at least float32, or None if not wanted."""

    hidden: Any
    weight: Any
    bias: Any


def gradient_scale(dtype: torch.dtype) -> float:
    """A factor for G in the forward pass. No loss scale has arrived yet, and small values would vanish in float16."""
    return 256.0 if dtype == torch.float16 else 1.0


def wanted_in_forward(hidden: Tensor, head: Head, dtype: torch.dtype) -> Wanted:
    """Not the weight's in float16: without the loss scale, its sum over many rows could overflow."""
    is_tracked = torch.is_grad_enabled()
    trains = head.weight.requires_grad or (head.bias is not None and head.bias.requires_grad)
    needs_hidden = hidden.requires_grad or is_in_functorch()  # vmap hides `requires_grad`
    return Wanted(is_tracked and needs_hidden, is_tracked and trains and dtype != torch.float16)


def new_gradients(hidden: Tensor, head: Head, dtype: torch.dtype, wanted: Wanted) -> HeadGradients:
    rows, wide = hidden.shape[:-1].numel(), torch.promote_types(dtype, torch.float32)
    return HeadGradients(
        hidden.new_zeros(rows, hidden.shape[-1], dtype=wide) if wanted.hidden else None,
        hidden.new_zeros(head.weight.shape, dtype=wide) if wanted.weight else None,
        hidden.new_zeros(head.bias.shape, dtype=wide) if wanted.weight and head.bias is not None else None,
    )


def sweep(
    visit: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    hidden: Tensor,
    head: Head,
    dtype: torch.dtype,
    wanted: Wanted,
    scale: float,
    bytes_per_logit: int,
) -> HeadGradients:
    """Calls `visit(x, chunk)` with each chunk of `rows` and its hidden states, in `dtype`.

    `visit` returns G times `scale`. That is read only if a gradient is wanted.
    """
    weight, found, hidden = head.weight, new_gradients(hidden, head, dtype, wanted), as_rows(hidden)
    # Every chunk passes over the weight's gradient, so a trainable head takes fewer, larger ones.
    budget = max(logit_bytes(), weight.numel() * dtype.itemsize if wanted.weight else 0)
    chunks = -(-len(rows) // max(1, budget // (len(weight) * bytes_per_logit)))
    for chunk in rows.chunk(chunks) if chunks else ():
        x = hidden.index_select(0, chunk).to(dtype)
        grad = visit(x, chunk)
        if wanted.hidden:
            packed = head.packed(dtype)
            product = packed.matmul(grad, widen(torch.zeros_like(x))) if packed else wide_product(grad, weight)
            found.hidden.index_copy_(0, chunk, product if scale == 1 else product.div_(scale))
        if wanted.weight:
            _add_product(found.weight, grad.t(), x)
        if found.bias is not None:
            found.bias.add_(grad.sum(0, dtype=found.bias.dtype))
        del grad  # before the next chunk is allocated
    return found


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in at least float32. A CPU that emulates their dtype never rounds it to that."""
    if is_emulated(left.dtype, left.device) and type(right) in PLAIN_TENSORS:
        return matmul(left, right, out=left.new_empty(len(left), right.shape[1], dtype=torch.float32))
    return widen(matmul(left, right))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif is_emulated(left.dtype, left.device):
        matmul(left, right, total, total)
    else:
        total += matmul(left, right)
