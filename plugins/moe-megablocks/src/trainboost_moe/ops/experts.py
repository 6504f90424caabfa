"""The experts as one differentiable op. passes.py has the mathematics."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.kernels.op import Gradients, Op
from trainboost_kit.kernels.tensors import cast, product_dtype, require_floats, widen
from trainboost_moe.ops.dispatch import Routing
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.passes import Activations, ExpertProjection, backward_pass, forward_pass
from trainboost_moe.ops.products import LazyWeight, StreamedStack

_Factors = tuple[Any, Any]
_Saved = tuple[Routing, Activations, _Factors, _Factors]


def run_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: ExpertProjection,
    down: ExpertProjection,
    gate: Gate | None,
    sparse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output in the shape and dtype of `x [tokens, width]`, and the running total of the experts' rows.

    `indices` and `weights` are `[tokens, top_k]`. Nothing else is assumed of them, so under expert parallelism a rank
    can pass the rows that it received, with one choice each. With no `gate`, the activation is a squared ReLU.
    """
    require_floats(x=x, weights=weights)
    experts, outputs, width = up.weight.shape
    if (
        x.shape != (indices.shape[0], width)
        or weights.shape != indices.shape
        or down.weight.shape != (experts, width, outputs if gate is None else outputs // 2)
    ):
        raise ValueError(f"The tokens {[*x.shape]} and their choices {[*indices.shape]} don't fit these experts.")
    is_streamed = isinstance(up.weight, StreamedStack) or isinstance(down.weight, StreamedStack)
    dtype, op = product_dtype(x), _untraced_experts if is_streamed else _experts
    out, offsets = op(cast(x, dtype), indices, weights, _cast(up, dtype), _cast(down, dtype), gate, sparse)
    return cast(out, x.dtype), offsets


@Op
def _experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: ExpertProjection,
    down: ExpertProjection,
    gate: Gate | None,
    sparse: bool,
) -> tuple[tuple[Tensor, Tensor], _Saved]:
    up_factors, down_factors = _cast_factors(up, x.dtype), _cast_factors(down, x.dtype)
    routing, scales = Routing.sort(indices, weights, up.weight, sparse)
    up, down = _for_passes(up, up_factors, x.dtype), _for_passes(down, down_factors, x.dtype)
    out, activations = forward_pass(x, routing, scales, up, down, gate)
    return (out, routing.offsets), (routing, activations, up_factors, down_factors)


_untraced_experts = torch.compiler.disable(_experts.__call__)  # torch 2.11 fails to trace a `StreamedStack` argument


@_experts.register_fake
def _(x: Tensor, indices: Tensor, weights: Tensor, up: ExpertProjection, down: ExpertProjection, sparse: bool) -> Any:
    slots, routing = indices.numel(), Routing.empty(indices, up.weight, sparse)
    low_ranks = (None if each.lora_a is None else x.new_empty(slots, each.lora_a.shape[1]) for each in (up, down))
    activations = Activations(widen(weights).new_empty(slots), x.new_empty(slots, up.weight.shape[1]), *low_ranks)
    saved = routing, activations, _cast_factors(up, x.dtype), _cast_factors(down, x.dtype)
    return (x.new_empty(x.shape), routing.offsets), saved


@_experts.register_backward
def _(
    grad: Tensor,
    x: Tensor,
    up: ExpertProjection,
    down: ExpertProjection,
    gate: Gate | None,
    saved: _Saved,
    needs_x: bool,
    needs_up: ExpertProjection,
    needs_down: ExpertProjection,
) -> Gradients:
    routing, activations, up_factors, down_factors = saved
    grads = _empty_gradients(up, needs_up), _empty_gradients(down, needs_down)
    projections = _for_passes(up, up_factors, x.dtype), _for_passes(down, down_factors, x.dtype)
    grad_x, grad_weights = backward_pass(grad, x, routing, activations, projections, gate, grads, needs_x)
    return {"x": grad_x, "weights": grad_weights, "up": grads[0], "down": grads[1]}


def _cast(projection: ExpertProjection, dtype: torch.dtype) -> ExpertProjection:
    weight, bias = projection.weight, projection.bias
    if isinstance(weight, Tensor) and weight.dtype != dtype:
        projection = projection._replace(weight=weight.to(dtype))
    return projection if bias is None else projection._replace(bias=cast(bias, dtype).contiguous())


def _cast_factors(projection: ExpertProjection, dtype: torch.dtype) -> _Factors:
    """LoRA's scaled A, and its B, each with its long side contiguous. Each takes one launch at most.

    This happens inside the op, so that their gradients are written once, in their own dtype and layout.
    """
    _, _, lora_a, lora_b, scale = projection
    if lora_a is None or lora_b is None:
        return None, None
    if scale != 1 or lora_a.dtype != dtype or not lora_a.is_contiguous():
        lora_a = torch.mul(lora_a, scale, out=lora_a.new_empty(lora_a.shape, dtype=dtype))
    _, outputs, rank = lora_b.shape
    if lora_b.dtype != dtype or not lora_b.is_contiguous() or rank % 16:  # rows of another length load slowly
        lora_b = lora_b.new_empty_strided(lora_b.shape, (outputs * rank, 1, outputs), dtype=dtype).copy_(lora_b)
    return lora_a, lora_b


def _for_passes(projection: ExpertProjection, factors: _Factors, dtype: torch.dtype) -> ExpertProjection:
    weight, bias, _, _, scale = projection
    weight = weight if isinstance(weight, Tensor) else LazyWeight(weight, dtype, weight.shape)
    return ExpertProjection(weight, bias, *factors, scale)


def _empty_gradients(projection: Any, needs: ExpertProjection) -> ExpertProjection:
    parts: Any = [
        torch.empty_like(part) if need is True else None for part, need in zip(projection, needs, strict=True)
    ]
    return ExpertProjection(*parts)
