"""Takes a head's gradients a chunk of rows at a time. With G = d result / d logits for a chunk:

d hidden = G W        d W = G^T hidden        d bias = sum over rows of G
"""

from collections.abc import Callable

import torch
from torch import Tensor

from trainboost_kit.contracts.recomputation import logit_bytes
from trainboost_kit.host.memory import FUSED_HEAD_BYTES
from trainboost_kit.kernels.ops import as_rows, matmul, widen

Gradients = tuple[Tensor, Tensor, Tensor]
"""For hidden, weight and bias, in at least float32. Those that weren't taken are empty."""


def boost_for(dtype: torch.dtype) -> float:
    """A factor for G in the forward pass. No loss scale has arrived yet, and small values would vanish in float16."""
    return 256.0 if dtype == torch.float16 else 1.0


def new_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, take_hidden: bool, take_weight: bool
) -> Gradients:
    rows, wide = hidden.shape[:-1].numel(), torch.promote_types(dtype, torch.float32)
    return (
        hidden.new_zeros(rows if take_hidden else 0, hidden.shape[-1], dtype=wide),
        hidden.new_zeros(weight.shape if take_weight else 0, dtype=wide),
        hidden.new_zeros(bias.shape if take_weight and bias is not None else 0, dtype=wide),
    )


def sweep(
    visit: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    takes: tuple[bool, bool],
    boost: float,
    bytes_per_logit: int,
) -> Gradients:
    """`visit(x, chunk)` gets some of `rows` and their hidden states, in the dtype of `weight`.

    It gives G times `boost`, which is read only if `takes` asks for the gradient of hidden or of the weight.
    """
    take_hidden, take_weight = takes
    grad_hidden, grad_weight, grad_bias = new_gradients(hidden, weight, bias, weight.dtype, *takes)
    hidden = as_rows(hidden)
    # Every chunk passes over the weight's gradient, so a trainable head takes fewer, larger ones.
    budget = max(logit_bytes(FUSED_HEAD_BYTES), weight.nbytes if take_weight else 0)
    chunks = -(-len(rows) // max(1, budget // (len(weight) * bytes_per_logit)))
    for chunk in rows.chunk(chunks) if chunks else ():
        x = hidden.index_select(0, chunk).to(weight.dtype)
        grad = visit(x, chunk)
        if take_hidden:
            product = widen(matmul(grad, weight))
            grad_hidden.index_copy_(0, chunk, product if boost == 1 else product.div_(boost))
        if take_weight:
            _add_product(grad_weight, grad.t(), x)
            if bias is not None:
                grad_bias += grad.sum(0, dtype=grad_bias.dtype)
        del grad  # before the next chunk is allocated
    return grad_hidden, grad_weight, grad_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += matmul(left, right)
