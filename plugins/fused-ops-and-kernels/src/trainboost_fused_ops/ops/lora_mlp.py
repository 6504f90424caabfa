"""A gated MLP with LoRA on its three frozen projections, as one op. See projections.py and gated.py.

The LoRA updates of gate and up are added inside the activation's kernel, and never written to memory. So is the down
adapter's part of the hidden gradient. Backward saves x or its recipe, the base outputs of gate and up, the three
low-rank activations, and the dropout masks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import gated, recompute
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.gated import Curve
from trainboost_fused_ops.ops.lora_products import LORA_A_FORWARD, LORA_B_FORWARD, Masks, Tensors
from trainboost_fused_ops.ops.projections import (
    Addends,
    Group,
    adapter_gradients,
    contiguous_rows,
    input_gradient,
    new_rows,
)
from trainboost_kit.kernels.backends import CUBLAS, Kernel, Native, Triton
from trainboost_kit.kernels.op import Gradients, StaticOp
from trainboost_kit.kernels.tensors import cast, is_in_backward, is_traced, product_dtype, widen, without_autocast

_GATE_UP, _DOWN = slice(0, 2), slice(2, 3)
_NO_MASKS: Masks = None, None, None


def lora_mlp(x: Tensor, group: Group, biases: Addends, dropouts: Sequence[float], curve: Curve) -> Tensor:
    """`down(activation(gate(x)) * up(x))`, for a group of gate, up and down. The caller has checked that x fits."""
    lora_a, masks = group.lora_as[-1], _NO_MASKS
    if any(dropouts):
        widths = None, None, lora_a.shape[1]
        masks = tuple([draw_mask(x, each, lora_a.dtype, width) for each, width in zip(dropouts, widths, strict=True)])
    # Checkpointing stops recomputing once the last op has saved its tensors, so it skips a product that comes later.
    # A tracer must see that product inside the op.
    defers_down = not is_traced() and is_in_backward()
    options = *curve, product_dtype(x), product_dtype(lora_a), defers_down
    out, hidden, low_rank = _lora_mlp(x, group, masks, biases, *options, packed_x=recompute.pack(x))
    if defers_down:
        with torch.no_grad():
            _project_down(out.detach(), hidden, low_rank, group, biases)
    return out


def _adapted(base: Tensor, low_rank: Tensor, mask: Tensor | None, factor: Tensor) -> Tensor:
    update = widen(low_rank) @ widen(factor.to(low_rank.dtype))
    return widen(base) + (update if mask is None else update.where(mask, 0))


def _activate(bases: Tensors, low_ranks: Tensors, lora_bs: Tensors, linear: float, cubic: float) -> Tensor:
    gate, up = (_adapted(bases[i], low_ranks[i], None, lora_bs[i].t()) for i in range(2))
    return gated.FORWARD.reference(gate, up, linear, cubic).to(bases[0].dtype)


def _activate_backward(
    grad: Tensor,
    grad_low_rank: Tensor,
    mask: Tensor | None,
    lora_a: Tensor,
    bases: Tensors,
    low_ranks: Tensors,
    lora_bs: Tensors,
    linear: float,
    cubic: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gate's gradient, which overwrites `grad`; up's gradient; and the hidden values, recomputed."""
    gate, up = (_adapted(bases[i], low_ranks[i], None, lora_bs[i].t()) for i in range(2))
    grad_gate, grad_up = gated.BACKWARD.reference(_adapted(grad, grad_low_rank, mask, lora_a), gate, up, linear, cubic)
    hidden = gated.FORWARD.reference(gate, up, linear, cubic)
    return grad.copy_(grad_gate), grad_up.to(grad.dtype), hidden.to(grad.dtype)


FORWARD = Kernel(
    _activate,
    CUBLAS,
    Triton("trainboost_fused_ops.kernels.lora_mlp:forward"),
    Native(native.LIBRARY, native.lora_gated_forward),
    rows={0: 0, 1: 0},
)
BACKWARD = Kernel(
    _activate_backward,
    CUBLAS,
    Triton("trainboost_fused_ops.kernels.lora_mlp:backward"),
    Native(native.LIBRARY, native.lora_gated_backward),
    rows=dict.fromkeys((0, 1, 2, 4, 5), 0),
)


class _Saved(NamedTuple):
    gate_up: Tensors
    """Their base outputs."""
    low_ranks: Tensors


@StaticOp
def _lora_mlp(
    x: Tensor,
    group: Group,
    masks: Masks,
    biases: Addends,
    linear: float,
    cubic: float,
    dtype: torch.dtype,
    adapter_dtype: torch.dtype,
    defers_down: bool,
) -> tuple[Tensors, _Saved]:
    """Returns the output and the inputs of the down projection. With `defers_down`, the output is only allocated."""
    (lora_as, lora_bs, scales, (gate, up, _)), rows = group, contiguous_rows(x)
    low_ranks = LORA_A_FORWARD((rows, rows), masks[_GATE_UP], lora_as[_GATE_UP], scales[_GATE_UP], False, adapter_dtype)
    rows = cast(rows, dtype)
    bases = gate.matmul_t(rows, biases[0]), up.matmul_t(rows, biases[1])
    del rows  # it may be a copy
    hidden = FORWARD(bases, low_ranks, lora_bs[_GATE_UP], linear, cubic)
    (low_rank,) = LORA_A_FORWARD((hidden,), masks[_DOWN], lora_as[_DOWN], scales[_DOWN], False, adapter_dtype)
    out = x.new_empty(*x.shape[:-1], lora_bs[-1].shape[0], dtype=dtype)
    if not defers_down:
        _project_down(out, hidden, low_rank, group, biases)
    return (out, hidden, low_rank), _Saved(bases, (*low_ranks, low_rank))


@without_autocast
def _project_down(out: Tensor, hidden: Tensor, low_rank: Tensor, group: Group, biases: Addends) -> None:
    outs = (group.weights[-1].matmul_t(hidden, biases[-1], contiguous_rows(out)),)
    LORA_B_FORWARD(outs, outs, (low_rank,), group.lora_bs[_DOWN])


@_lora_mlp.register_fake
def _(x: Tensor, group: Group, dtype: torch.dtype, adapter_dtype: torch.dtype) -> tuple[Tensors, _Saved]:
    (rank, inner), width = group.lora_as[-1].shape, group.lora_bs[-1].shape[0]
    hidden, gate, up = (new_rows(x, inner, dtype) for _ in range(3))
    low_ranks = tuple(new_rows(x, rank, adapter_dtype) for _ in range(3))
    return (x.new_empty(*x.shape[:-1], width, dtype=dtype), hidden, low_ranks[-1]), _Saved((gate, up), low_ranks)


@_lora_mlp.register_backward
def _(
    grad: Tensor,
    group: Group,
    masks: Masks,
    linear: float,
    cubic: float,
    packed_x: recompute.Packed,
    saved: _Saved,
    needs_x: bool,
) -> Gradients:
    (lora_as, lora_bs, scales, weights), (bases, low_ranks), x = group, saved, recompute.unpack(packed_x)
    rows, grad, dtype = contiguous_rows(x), contiguous_rows(grad), low_ranks[0].dtype
    (grad_low_rank,) = LORA_A_FORWARD((grad,), _NO_MASKS[_DOWN], lora_bs[_DOWN], scales[_DOWN], True, dtype)
    grad_hidden = weights[-1].matmul(grad), grad_low_rank, masks[-1], lora_as[-1]
    grad_gate, grad_up, hidden = BACKWARD(*grad_hidden, bases, low_ranks[_GATE_UP], lora_bs[_GATE_UP], linear, cubic)
    grads = grad_gate, grad_up
    grad_low_ranks = LORA_A_FORWARD(grads, _NO_MASKS[_GATE_UP], lora_bs[_GATE_UP], scales[_GATE_UP], True, dtype)
    grad_as, grad_bs = adapter_gradients(
        (rows, rows, hidden), masks, low_ranks, (*grads, grad), (*grad_low_ranks, grad_low_rank)
    )
    del hidden  # before the input's gradient is allocated
    gate_up = weights[_GATE_UP], lora_as[_GATE_UP], masks[_GATE_UP]
    grad_x = input_gradient(x, *gate_up, grads, grad_low_ranks) if needs_x else None
    return {"x": grad_x, "group": {"lora_as": grad_as, "lora_bs": grad_bs}}
