"""The experts as two ops, for torch.compile.

An op gives an empty tensor in place of None. A packed weight travels as its tensors and a line of text.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainboost_kit.contracts.experts import PackedStack
from trainboost_kit.kernels.ops import custom_op, widen
from trainboost_moe.ops.dispatch import Routing
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.passes import ExpertProjection, backward_pass, forward_pass
from trainboost_moe.ops.products import PackedWeight


def trace_experts(
    x: Tensor, indices: Tensor, weights: Tensor, up: ExpertProjection, down: ExpertProjection, gate: Gate, sparse: bool
) -> tuple[Tensor, Tensor]:
    """The casts stay outside the op, where the compiler fuses them."""
    parts: list[Tensor | None] = []
    packed: list[Tensor] = []
    forms = []
    for weight, bias, lora_a, lora_b, scale in (up, down):
        if isinstance(weight, PackedStack):
            forms.append(f"{len(weight.tensors)} {weight.decoder} {weight.form}")
            packed += weight.tensors
        parts += [
            weight.to(x.dtype) if isinstance(weight, Tensor) else None,
            None if bias is None else bias.to(x.dtype).contiguous(),
            None if lora_a is None else (scale * lora_a).to(x.dtype).contiguous(),
            None if lora_b is None else lora_b.to(x.dtype).mT.contiguous().mT,
        ]
    options = [float(each) for each in gate], sparse, "\n".join(forms), packed
    out, _, offsets, *_ = _experts(indices, *options, x, widen(weights), *parts)
    return out, offsets


@custom_op
def _experts(
    indices: Tensor,
    gate: list[float],
    sparse: bool,
    forms: str,
    packed: list[Tensor],
    x: Tensor,
    weights: Tensor,
    up: Tensor | None,
    up_bias: Tensor | None,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down: Tensor | None,
    down_bias: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
) -> list[Tensor]:
    projections = _projections(forms, packed, x.dtype, (up, up_bias, up_a, up_b, down, down_bias, down_a, down_b))
    routing, scales = Routing.sort(indices, weights, projections[0].weight, sparse)
    out, *kept = forward_pass(routing, _as_gate(gate), x, scales, *projections)
    return [out, routing.order, routing.offsets, scales, *(x.new_empty(0) if each is None else each for each in kept)]


@_experts.register_fake
def _(
    indices: Tensor, gate: Any, sparse: bool, forms: str, packed: Any, x: Tensor, weights: Tensor, *parts: Any
) -> list[Tensor]:
    slots, (experts, both, _) = indices.numel(), _projections(forms, packed, x.dtype, parts)[0].weight.shape
    routing = [indices.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1)]
    thin = [x.new_empty(0) if a is None else x.new_empty(slots, a.shape[1]) for a in parts[2::4]]
    return [x.new_empty(x.shape), *routing, weights.new_empty(slots), x.new_empty(slots, both), *thin]


@custom_op
def _experts_backward(
    grad: Tensor,
    gate: list[float],
    sparse: bool,
    forms: str,
    top_k: int,
    needs: list[bool],
    saved: list[Tensor | None],
) -> list[Tensor]:
    tensors: list[Any] = saved
    (x, order, offsets, *kept), parts, packed = tensors[:7], tensors[7:15], tensors[15:]
    found = [torch.empty_like(part) if need else None for part, need in zip(parts, needs[2:], strict=True)]
    routing, projections = Routing(order, offsets, top_k, sparse), _projections(forms, packed, x.dtype, parts)
    first = backward_pass(grad, routing, _as_gate(gate), needs[0], (x, *kept), projections, found)
    return [grad.new_empty(0) if each is None else each for each in (*first, *found)]


@_experts_backward.register_fake
def _(grad: Tensor, gate: Any, sparse: bool, forms: str, top_k: int, needs: Any, saved: list[Any]) -> list[Tensor]:
    x, scales, parts = saved[0], saved[3], saved[7:15]
    grad_x, grad_weights = x.new_empty(x.shape if needs[0] else 0), scales.new_empty(x.shape[0], top_k)
    others = (
        torch.empty_like(part) if need else grad.new_empty(0) for part, need in zip(parts, needs[2:], strict=True)
    )
    return [grad_x, grad_weights, *others]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    indices, gate, sparse, forms, packed, x, _, *parts = inputs
    ctx.options, ctx.packed_count = (gate, sparse, forms, indices.shape[1]), len(packed)
    ctx.save_for_backward(x, *output[1:], *parts, *packed)


def _gradient(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    needs = list(ctx.needs_input_grad[5:])
    found = _experts_backward(grads[0], *ctx.options, needs, list(ctx.saved_tensors))
    wanted = (each if need else None for each, need in zip(found, needs, strict=True))
    return None, None, None, None, [None] * ctx.packed_count, *wanted


def _projections(forms: str, packed: list[Tensor], dtype: torch.dtype, parts: Sequence[Any]) -> list[ExpertProjection]:
    weights = [parts[0], parts[4]]
    for place, line in enumerate(forms.splitlines()):
        count, decoder, form = line.split(" ", 2)
        stack, packed = PackedStack(decoder, form, packed[: int(count)]), packed[int(count) :]
        weights[place] = PackedWeight.of(stack, dtype)
    return [ExpertProjection(weights[0], *parts[1:4]), ExpertProjection(weights[1], *parts[5:])]


def _as_gate(values: list[float]) -> Gate:
    linear, cubic, limit, shift, interleaved = values
    return Gate(linear, cubic, limit, shift, bool(interleaved))


_experts.register_autograd(_gradient, setup_context=_setup)
