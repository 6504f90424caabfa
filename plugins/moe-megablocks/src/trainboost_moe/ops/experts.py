"""A token's chosen experts, weighted and summed. For one choice, with weight s and expert e:

    both = x U^T + bias        hidden = gate(both)        y += s (hidden D^T + bias)

Under LoRA, each of U and D is W + B A, which is never built: x (W + B A)^T = x W^T + (x A^T) B^T. Backward goes
the same way, dy (W + B A) = dy W + (dy B) A, and those thin results give dA and dB.

Backward keeps x, `both` and the thin results. It rebuilds `hidden`, and never needs an expert's unweighted output:

    ds = dy . (hidden D^T + bias) = (dy D) . hidden + dy . bias
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost.kit.backends import Kernel
from trainboost.kit.ops import product_dtype, require_floats, unit_stride, widen
from trainboost_moe.ops import gate as gates
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.products import OUTER, PACKED_PRODUCT, PRODUCT, SPARSE_OUTER, SPARSE_PRODUCT, Flow, PackedWeight
from trainboost_moe.ops.routing import route


class Projection(NamedTuple):
    weight: Tensor | PackedWeight
    """`[experts, outputs, inputs]`, with any strides."""
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    """`[experts, rank, inputs]`, scaled."""
    lora_b: Tensor | None = None
    """`[experts, outputs, rank]`"""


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
    routing = _Routing(*route(indices, experts), indices.shape[1], sparse)
    with torch.autocast(x.device.type, enabled=False):
        out = _Experts.apply(routing, gate, x.to(dtype), widen(weights), *_prepare(up, dtype), *_prepare(down, dtype))
    return out.to(x.dtype), routing.offsets


def product_kernel(weight: Tensor | PackedWeight, sparse: bool) -> Kernel[..., Any]:
    return PACKED_PRODUCT if isinstance(weight, PackedWeight) else SPARSE_PRODUCT if sparse else PRODUCT


def _prepare(projection: Projection, dtype: torch.dtype) -> Projection:
    weight, *small = projection
    weight = weight.to(dtype) if isinstance(weight, Tensor) else weight
    return Projection(weight, *(None if each is None else each.to(dtype).contiguous() for each in small))


@dataclass
class _Routing:
    order: Tensor
    offsets: Tensor
    top_k: int
    sparse: bool

    def shrink(self, x: Tensor, flow: Flow, factor: Tensor | None) -> Tensor | None:
        return None if factor is None else PRODUCT(x, self.order, self.offsets, self.top_k, flow, factor)

    def product(self, x: Tensor, flow: Flow, weight: Tensor | PackedWeight, *others: Any) -> Any:
        return product_kernel(weight, self.sparse)(x, self.order, self.offsets, self.top_k, flow, weight, *others)

    def outer(self, x: Tensor, flow: Flow, out: Tensor, other: Tensor, is_thin: bool = True) -> Tensor:
        kernel = SPARSE_OUTER if self.sparse and not is_thin else OUTER
        return kernel(x, self.order, self.offsets, self.top_k, flow, out, other)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routing: _Routing, gate: Gate, x: Tensor, weights: Tensor, *parts: Any) -> Tensor:
        x, up, down = unit_stride(x), Projection(*parts[:4]), Projection(*parts[4:])
        scales = weights.reshape(-1).index_select(0, routing.order)
        thin_up = routing.shrink(x, "gather", up.lora_a)
        both, hidden = routing.product(x, "gather", up.weight, up.bias, thin_up, up.lora_b, None, gate)
        thin_down = routing.shrink(hidden, "stay", down.lora_a)
        ctx.routing, ctx.gate = routing, gate
        ctx.packed = [part if isinstance(part, PackedWeight) else None for part in parts]
        tensors = (part if isinstance(part, Tensor) else None for part in parts)
        ctx.save_for_backward(x, scales, both, thin_up, thin_down, *tensors)
        return routing.product(hidden, "scatter", down.weight, down.bias, thin_down, down.lora_b, scales)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(grad.device.type, enabled=False):
            return None, None, *_gradients(ctx, unit_stride(grad))


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    x, scales, both, thin_up, thin_down, *tensors = ctx.saved_tensors
    parts = [tensor if packed is None else packed for tensor, packed in zip(tensors, ctx.packed, strict=True)]
    up, down, routing = Projection(*parts[:4]), Projection(*parts[4:]), ctx.routing
    found = [
        torch.empty_like(part) if need else None for part, need in zip(parts, ctx.needs_input_grad[4:], strict=True)
    ]
    grad_up, grad_down = Projection(*found[:4]), Projection(*found[4:])  # type: ignore[arg-type]

    back_down = routing.shrink(grad, "gather", _transposed(down.lora_b))
    grad_hidden = routing.product(grad, "gather", down.weight.mT, None, back_down, _transposed(down.lora_a))
    hidden, grad_both, grad_scales = gates.BACKWARD(grad_hidden, both, scales, ctx.gate)
    del grad_hidden
    if down.bias is not None:
        grad_scales += routing.shrink(grad, "gather", down.bias[:, None])[:, 0]
    if isinstance(grad_down.weight, Tensor):
        routing.outer(grad, "gather", grad_down.weight.mT, hidden, is_thin=False)
    if grad_down.bias is not None:
        routing.outer(grad, "gather", grad_down.bias[:, None], scales[:, None].to(grad.dtype))
    if grad_down.lora_a is not None:
        routing.outer(hidden, "stay", grad_down.lora_a, back_down)
    if grad_down.lora_b is not None:
        routing.outer(grad, "gather", grad_down.lora_b.mT, (thin_down * scales[:, None]).to(grad.dtype))
    del hidden

    back_up = routing.shrink(grad_both, "stay", _transposed(up.lora_b))
    if isinstance(grad_up.weight, Tensor):
        routing.outer(x, "gather", grad_up.weight, grad_both, is_thin=False)
    if grad_up.bias is not None:
        routing.outer(grad_both, "stay", grad_up.bias[:, None], grad.new_ones(len(both), 1))
    if grad_up.lora_a is not None:
        routing.outer(x, "gather", grad_up.lora_a, back_up)
    if grad_up.lora_b is not None:
        routing.outer(grad_both, "stay", grad_up.lora_b.mT, thin_up)
    grad_x = None
    if ctx.needs_input_grad[2]:
        grad_x = routing.product(grad_both, "scatter", up.weight.mT, None, back_up, _transposed(up.lora_a))
    grad_weights = torch.empty_like(scales).index_copy_(0, routing.order.long(), grad_scales.to(scales.dtype))
    return [grad_x, grad_weights.view(-1, routing.top_k), *found]


def _transposed(factor: Tensor | None) -> Tensor | None:
    return None if factor is None else factor.mT
