"""The experts as one differentiable function. passes.py has the mathematics."""

from typing import Any

import torch
from torch import Tensor

from trainboost_kit.contracts.experts import PackedStack
from trainboost_kit.kernels.ops import cast, product_dtype, require_floats, without_autocast
from trainboost_moe.ops.dispatch import Routing
from trainboost_moe.ops.gate import SQUARED_RELU, Gate
from trainboost_moe.ops.passes import ExpertProjection, backward_pass, forward_pass
from trainboost_moe.ops.products import PackedWeight
from trainboost_moe.ops.traced import trace_experts


def run_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: ExpertProjection,
    down: ExpertProjection,
    gate: Gate,
    sparse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output in the shape and dtype of `x [tokens, width]`, and the running total of the experts' rows.

    `indices` and `weights` are `[tokens, top_k]`. Nothing else is assumed of them, so under expert parallelism a rank
    can pass the rows that it received, with one choice each.
    """
    require_floats(x=x, weights=weights)
    experts, both, width = up.weight.shape
    if (
        x.shape != (indices.shape[0], width)
        or weights.shape != indices.shape
        or down.weight.shape != (experts, width, both if gate == SQUARED_RELU else both // 2)
    ):
        raise ValueError(f"The tokens {[*x.shape]} and their choices {[*indices.shape]} don't fit these experts.")
    dtype = product_dtype(x)
    if torch.compiler.is_compiling() and not isinstance(up.weight, PackedWeight):
        out, offsets = trace_experts(x.to(dtype), indices, weights, up, down, gate, sparse)
        return out.to(x.dtype), offsets
    options = gate, sparse, up.lora_scale, down.lora_scale
    out, offsets = _apply(indices, options, cast(x, dtype), weights, *_parts(up, dtype), *_parts(down, dtype))
    return cast(out, x.dtype), offsets


class _Experts(torch.autograd.Function):
    """An op would cost its dispatch, and have streamed weights read whole.

    LoRA's factors are cast in here, so that their gradients are written once, in their own dtype and layout.
    """

    @staticmethod
    def forward(ctx: Any, indices: Tensor, options: Any, x: Tensor, weights: Tensor, *parts: Any) -> Any:
        gate, sparse, up_scale, down_scale = ctx.options = options
        up, down = _cast(x.dtype, up_scale, *parts[:4]), _cast(x.dtype, down_scale, *parts[4:])
        ctx.routing, scales = Routing.sort(indices, weights, up.weight, sparse)
        out, *kept = forward_pass(ctx.routing, gate, x, scales, up, down)
        ctx.packed = [part if isinstance(part, PackedWeight) else None for part in parts]
        dense = (part if isinstance(part, Tensor) else None for part in parts)
        ctx.save_for_backward(x, scales, *kept, *up[2:4], *down[2:4], *dense)
        ctx.set_materialize_grads(False)
        return out, ctx.routing.offsets

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        saved, needs, (gate, _sparse, up_scale, down_scale) = ctx.saved_tensors, ctx.needs_input_grad, ctx.options
        if grad is None:
            return (None,) * len(needs)
        parts = [tensor if packed is None else packed for tensor, packed in zip(saved[9:], ctx.packed, strict=True)]
        up = ExpertProjection(parts[0], parts[1], saved[5], saved[6], up_scale)
        down = ExpertProjection(parts[4], parts[5], saved[7], saved[8], down_scale)
        found = [torch.empty_like(part) if need else None for part, need in zip(parts, needs[4:], strict=True)]
        return None, None, *backward_pass(grad, ctx.routing, gate, needs[2], saved[:5], (up, down), found), *found


_apply = without_autocast(_Experts.apply)


def _parts(projection: ExpertProjection, dtype: torch.dtype) -> tuple[Any, ...]:
    weight, bias, lora_a, lora_b, _ = projection
    if isinstance(weight, Tensor):
        weight = cast(weight, dtype)
    elif isinstance(weight, PackedStack):
        weight = PackedWeight.of(weight, dtype)
    return weight, None if bias is None else bias.to(dtype).contiguous(), lora_a, lora_b


def _cast(dtype: torch.dtype, scale: float, weight: Any, bias: Any, lora_a: Any, lora_b: Any) -> ExpertProjection:
    """One launch for each factor, which leaves its long side end to end in memory."""
    if lora_a is None:
        return ExpertProjection(weight, bias)
    if scale != 1 or lora_a.dtype != dtype or not lora_a.is_contiguous():
        lora_a = torch.mul(lora_a, scale, out=lora_a.new_empty(lora_a.shape, dtype=dtype))
    _, outputs, rank = lora_b.shape
    if lora_b.dtype != dtype or not lora_b.is_contiguous() or rank % 16:  # rows of another length load slowly
        lora_b = lora_b.new_empty_strided(lora_b.shape, (outputs * rank, 1, outputs), dtype=dtype).copy_(lora_b)
    return ExpertProjection(weight, bias, lora_a, lora_b)
