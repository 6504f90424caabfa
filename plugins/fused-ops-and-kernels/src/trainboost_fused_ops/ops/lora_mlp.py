"""A gated MLP with LoRA on its three frozen projections, as one autograd node. See projections.py and gated.py.

The gate's and up's updates are added inside the activation's kernel, and never written. So is down's part of the
hidden gradient. Backward keeps x or its recipe, the two base products, the thin products and the masks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainboost_fused_ops import native
from trainboost_fused_ops.ops import gated, projections
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.gated import Curve
from trainboost_fused_ops.ops.projections import Group, Projection, contiguous_rows, interleave
from trainboost_fused_ops.ops.thin_products import EXPAND, Tensors
from trainboost_kit.kernels.backends import Kernel
from trainboost_kit.kernels.ops import as_rows, custom_op, from_rows, matmul, product_dtype, widen, without_autocast


def lora_mlp(x: Tensor, gate: Projection, up: Projection, down: Projection, curve: Curve) -> Tensor:
    """`down(activation(gate(x)) * up(x))`. The three must pass `can_group`, and have contiguous adapters."""
    keeps = [draw_mask(x, each.dropout, each.lora_a.dtype) for each in (gate, up)]
    keeps.append(draw_mask(x, down.dropout, down.lora_a.dtype, down.lora_a.shape[1]))
    group = projections.make_group((gate, up, down), keeps)
    dtypes, adapters = (product_dtype(x), product_dtype(gate.lora_a)), interleave(group.lora_as, group.lora_bs)
    if not torch.compiler.is_compiling():
        return _run(x, group, curve, dtypes, adapters)
    frozen = (*[weight.tensors[0] for weight in group.weights], *group.biases, *group.keeps)
    present = [x.new_empty(0).detach() if each is None else each for each in frozen]
    return _lora_mlp(x, list(adapters), present, list(group.scales), list(curve), *dtypes)[0]


def _adapted(base: Tensor, thin: Tensor, keep: Tensor | None, factor: Tensor) -> Tensor:
    update = widen(thin) @ widen(factor.to(thin.dtype))
    return widen(base) + (update if keep is None else update.where(keep, 0))


def _activate(bases: Tensors, thins: Tensors, lora_bs: Tensors, linear: float, cubic: float) -> Tensor:
    gate, up = (_adapted(bases[i], thins[i], None, lora_bs[i].t()) for i in range(2))
    return gated.FORWARD.reference(gate, up, linear, cubic).to(bases[0].dtype)


def _activate_backward(
    grad: Tensor,
    grad_thin: Tensor,
    keep: Tensor | None,
    lora_a: Tensor,
    bases: Tensors,
    thins: Tensors,
    lora_bs: Tensors,
    linear: float,
    cubic: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gate, up = (_adapted(bases[i], thins[i], None, lora_bs[i].t()) for i in range(2))
    grad_gate, grad_up = gated.BACKWARD.reference(_adapted(grad, grad_thin, keep, lora_a), gate, up, linear, cubic)
    hidden = gated.FORWARD.reference(gate, up, linear, cubic)
    return grad.copy_(grad_gate), grad_up.to(grad.dtype), hidden.to(grad.dtype)


FORWARD = Kernel(
    _activate,
    rows={0: 0, 1: 0},
    triton="trainboost_fused_ops.kernels.lora_mlp:forward",
    native=(native.LIBRARY, native.lora_gated_forward),
    multiplies=True,
)
# Gives the gate's gradient in the memory of `grad`, up's gradient, and the hidden values again.
BACKWARD = Kernel(
    _activate_backward,
    rows=dict.fromkeys((0, 1, 2, 4, 5), 0),
    triton="trainboost_fused_ops.kernels.lora_mlp:backward",
    native=(native.LIBRARY, native.lora_gated_backward),
    multiplies=True,
)


def _to_hidden(x: Tensor, group: Group, curve: Sequence[float], dtypes: Sequence[torch.dtype]) -> Tensors:
    """The hidden values, then what backward keeps: two base products and three thin ones."""
    rows, first = contiguous_rows(x), group.part(0, 2)
    thins, bases = first.thins(rows, dtypes[1]), first.bases(rows, dtypes[0])
    hidden = FORWARD(bases, thins, first.lora_bs, *curve)
    return hidden, *bases, *thins, *group.part(2, 3).thins(hidden, dtypes[1])


def _fill(out: Tensor, hidden: Tensor, thin: Tensor, group: Group) -> None:
    outs = (matmul(hidden, group.dense(2, hidden.dtype).t(), group.biases[2], as_rows(out)),)
    EXPAND(outs, outs, (thin,), group.lora_bs[2:])


def _new_output(x: Tensor, lora_b: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty((*x.shape[:-1], lora_b.shape[0]), dtype=dtype)


@without_autocast
def _backward_pass(
    grad: Tensor, x: Tensor, group: Group, kept: Tensors, curve: Sequence[float], need_x: bool
) -> tuple[Tensor | None, list[Tensor]]:
    rows, grad, first, thins = contiguous_rows(x), contiguous_rows(grad), group.part(0, 2), kept[2:]
    (last_thin,) = group.part(2, 3).thin_gradients((grad,), thins[0].dtype)
    down = matmul(grad, group.dense(2, grad.dtype)), last_thin, group.keeps[2], group.lora_as[2]
    grad_gate, grad_up, hidden = BACKWARD(*down, kept[:2], thins[:2], first.lora_bs, *curve)
    grads = grad_gate, grad_up
    grad_thins = first.thin_gradients(grads, thins[0].dtype)
    found = group.adapter_gradients((rows, rows, hidden), thins, (*grads, grad), (*grad_thins, last_thin))
    del hidden
    return from_rows(first.input_gradient(rows, grads, grad_thins), x) if need_x else None, found


@without_autocast
def _run(x: Tensor, group: Group, curve: Curve, dtypes: Sequence[torch.dtype], adapters: Tensors) -> Tensor:
    # The last product comes after the node has saved its tensors, which is where checkpointing stops recomputing.
    out, hidden, thin = LoraMlp.apply(x, group, curve, dtypes, *adapters)
    with torch.no_grad():
        _fill(out.detach(), hidden, thin, group)
    return out


class LoraMlp(torch.autograd.Function):
    """Gives room for the output, and what `_fill` makes it from."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, curve: Curve, dtypes: Sequence[torch.dtype], *_: Tensor) -> Tensors:
        hidden, *kept = _to_hidden(x, group, curve, dtypes)
        ctx.curve = curve
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(hidden, kept[-1])
        projections.save(ctx, x, group, *kept)
        return _new_output(x, group.lora_bs[2], dtypes[0]), hidden, kept[-1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        projections.refuse_second_derivative()
        if grads[0] is None:
            return (None,) * 10
        grad_x, found = _backward_pass(grads[0], *projections.restore(ctx), ctx.curve, ctx.needs_input_grad[0])
        return grad_x, None, None, None, *found


# The same on dense weights as two ops, for torch.compile. `frozen` has the weights, the biases and the masks, with an
# empty tensor for None.


def _as_group(adapters: list[Tensor], frozen: list[Tensor], scales: list[float]) -> Group:
    optional = tuple(each if each.numel() else None for each in frozen[3:])
    weights = [projections.dense_weight(each) for each in frozen[:3]]
    return Group(tuple(adapters[::2]), tuple(adapters[1::2]), optional[3:], tuple(scales), weights, optional[:3])


@custom_op
def _lora_mlp(
    x: Tensor,
    adapters: list[Tensor],
    frozen: list[Tensor],
    scales: list[float],
    curve: list[float],
    dtype: torch.dtype,
    thin_dtype: torch.dtype,
) -> list[Tensor]:
    group, out = _as_group(adapters, frozen, scales), _new_output(x, adapters[5], dtype)
    hidden, *kept = _to_hidden(x, group, curve, (dtype, thin_dtype))
    _fill(out, hidden, kept[-1], group)
    return [out, *kept]


@_lora_mlp.register_fake
def _(x: Tensor, adapters: list[Tensor], *others: Any) -> list[Tensor]:
    rows, (inner, rank), (dtype, thin_dtype) = x.numel() // x.shape[-1], adapters[1].shape, others[-2:]
    bases = [x.new_empty((rows, inner), dtype=dtype) for _ in range(2)]
    return [
        _new_output(x, adapters[5], dtype),
        *bases,
        *(x.new_empty((rows, rank), dtype=thin_dtype) for _ in range(3)),
    ]


@custom_op
def _lora_mlp_backward(
    grad: Tensor, x: Tensor, saved: list[Tensor], scales: list[float], curve: list[float], need_x: bool
) -> list[Tensor]:
    group = _as_group(saved[:6], saved[6:15], scales)
    grad_x, found = _backward_pass(grad, x, group, tuple(saved[15:]), curve, need_x)
    return [x.new_empty(0) if grad_x is None else grad_x, *found]


@_lora_mlp_backward.register_fake
def _(grad: Tensor, x: Tensor, saved: list[Tensor], *others: Any) -> list[Tensor]:
    return [x.new_empty(x.shape if others[-1] else 0), *(each.new_empty(each.shape) for each in saved[:6])]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, adapters, frozen, ctx.scales, ctx.curve, *_ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, *adapters, *frozen, *output[1:])


def _gradient(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    (x, *saved), need_x = ctx.saved_tensors, ctx.needs_input_grad[0]
    grad_x, *found = _lora_mlp_backward(grads[0], x, saved, ctx.scales, ctx.curve, need_x)
    return grad_x if need_x else None, found, [None] * 9, None, None, None, None


_lora_mlp.register_autograd(_gradient, setup_context=_setup)
