"""The experts as one differentiable function. passes.py has the mathematics."""

from typing import Any

import torch
from torch import Tensor

from trainboost.kit.ops import custom_op, product_dtype, require_floats, widen
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.passes import Projection, Routing, backward_pass, forward_pass
from trainboost_moe.ops.products import PackedWeight
from trainboost_moe.ops.routing import route


def run_experts(
    x: Tensor, indices: Tensor, weights: Tensor, up: Projection, down: Projection, gate: Gate, sparse: bool = False
) -> tuple[Tensor, Tensor]:
    """The output in the shape and dtype of `x [tokens, width]`, and the running total of the experts' rows.

    `indices` and `weights` are `[tokens, top_k]`. Nothing else is assumed of them, so under expert parallelism a rank
    can pass the rows that it received, with one choice each.
    """
    require_floats(x=x, weights=weights)
    experts, both, width = up.weight.shape
    if (
        x.shape != (len(indices), width)
        or weights.shape != indices.shape
        or down.weight.shape != (experts, width, both // 2)
    ):
        raise ValueError(f"The tokens {[*x.shape]} and their choices {[*indices.shape]} don't fit these experts.")
    dtype = product_dtype(x)
    inputs = x.to(dtype), widen(weights), *_prepare(up, dtype), *_prepare(down, dtype)
    if torch.compiler.is_compiling() and isinstance(up.weight, Tensor):
        out, _, offsets, *_ = _experts(indices, [float(each) for each in gate], sparse, *inputs)
        return out.to(x.dtype), offsets
    routing = Routing(*route(indices, experts), indices.shape[1], sparse)
    with torch.autocast(x.device.type, enabled=False):
        return _Experts.apply(routing, gate, *inputs).to(x.dtype), routing.offsets


def _prepare(projection: Projection, dtype: torch.dtype) -> Projection:
    weight, *small = projection
    weight = weight.to(dtype) if isinstance(weight, Tensor) else weight
    return Projection(weight, *(None if each is None else each.to(dtype).contiguous() for each in small))


class _Experts(torch.autograd.Function):
    """An op couldn't take packed weights, and would have streamed ones read whole."""

    @staticmethod
    def forward(ctx: Any, routing: Routing, gate: Gate, x: Tensor, weights: Tensor, *parts: Any) -> Tensor:
        out, *kept = forward_pass(routing, gate, x, weights, *parts)
        ctx.routing, ctx.gate = routing, gate
        ctx.packed = [part if isinstance(part, PackedWeight) else None for part in parts]
        ctx.save_for_backward(*kept, x, *(part if isinstance(part, Tensor) else None for part in parts))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        parts = [tensor if packed is None else packed for tensor, packed in zip(saved[5:], ctx.packed, strict=True)]
        with torch.autocast(grad.device.type, enabled=False):
            return None, None, *backward_pass(ctx.routing, ctx.gate, ctx.needs_input_grad[2:], grad, *saved[:5], *parts)


# The same as two ops, for torch.compile. An op gives an empty tensor in place of None.


@custom_op
def _experts(
    indices: Tensor,
    gate: list[float],
    sparse: bool,
    x: Tensor,
    weights: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    up_a: Tensor | None,
    up_b: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
) -> list[Tensor]:
    routing = Routing(*route(indices, len(up)), indices.shape[1], sparse)
    out, *kept = forward_pass(
        routing, _as_gate(gate), x, weights, up, up_bias, up_a, up_b, down, down_bias, down_a, down_b
    )
    return [out, routing.order, routing.offsets, *(x.new_empty(0) if each is None else each for each in kept)]


@_experts.register_fake
def _(indices: Tensor, gate: list[float], sparse: bool, x: Tensor, weights: Tensor, *parts: Any) -> list[Tensor]:
    slots, (experts, both, _) = indices.numel(), parts[0].shape
    routing = [indices.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1)]
    thin = [x.new_empty(0) if a is None else x.new_empty(slots, a.shape[1]) for a in parts[2::4]]
    return [x.new_empty(x.shape), *routing, weights.new_empty(slots), x.new_empty(slots, both), *thin]


@custom_op
def _experts_backward(
    grad: Tensor, gate: list[float], sparse: bool, top_k: int, needs: list[bool], saved: list[Tensor | None]
) -> list[Tensor]:
    order, offsets, *rest = saved
    assert order is not None
    assert offsets is not None
    found = backward_pass(Routing(order, offsets, top_k, sparse), _as_gate(gate), needs, grad, *rest)
    return [grad.new_empty(0) if each is None else each for each in found]


@_experts_backward.register_fake
def _(grad: Tensor, gate: Any, sparse: bool, top_k: int, needs: list[bool], saved: list[Any]) -> list[Tensor]:
    scales, x, *parts = saved[2], *saved[6:]
    grad_x, grad_weights = x.new_empty(x.shape if needs[0] else 0), scales.new_empty(len(x), top_k)
    others = (
        torch.empty_like(part) if need else grad.new_empty(0) for part, need in zip(parts, needs[2:], strict=True)
    )
    return [grad_x, grad_weights, *others]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    indices, gate, sparse, x, _, *parts = inputs
    ctx.options = gate, sparse, indices.shape[1]
    ctx.save_for_backward(*output[1:], x, *parts)


def _gradient(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[3:])
    found = _experts_backward(grads[0], *ctx.options, needs, list(ctx.saved_tensors))
    return None, None, None, *(each if need else None for each, need in zip(found, needs, strict=True))


def _as_gate(values: list[float]) -> Gate:
    linear, cubic, limit, shift, interleaved = values
    return Gate(linear, cubic, limit, shift, bool(interleaved))


_experts.register_autograd(_gradient, setup_context=_setup)
