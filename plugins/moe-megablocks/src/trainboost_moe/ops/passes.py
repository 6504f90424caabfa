"""A token's chosen experts, weighted and summed. For one choice, with weight s and expert e:

    both = x U^T + bias        hidden = gate(both)        y += s (hidden D^T + bias)

Under LoRA, each of U and D is W + B A, which is never built: x (W + B A)^T = x W^T + (x A^T) B^T. Backward goes
the same way, dy (W + B A) = dy W + (dy B) A, and those thin results give dA and dB.

Backward keeps x, `both` and the thin results. It rebuilds `hidden`, and never needs an expert's unweighted output:

    ds = dy . (hidden D^T + bias) = (dy D) . hidden + dy . bias
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost.kit.backends import Kernel
from trainboost.kit.ops import unit_stride
from trainboost_moe.ops import gate as gates
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.products import OUTER, PACKED_PRODUCT, PRODUCT, SPARSE_OUTER, SPARSE_PRODUCT, Flow, PackedWeight


class Projection(NamedTuple):
    weight: Tensor | PackedWeight
    """`[experts, outputs, inputs]`, with any strides."""
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    """`[experts, rank, inputs]`, scaled."""
    lora_b: Tensor | None = None
    """`[experts, outputs, rank]`"""


def product_kernel(weight: Tensor | PackedWeight, sparse: bool) -> Kernel[..., Any]:
    return PACKED_PRODUCT if isinstance(weight, PackedWeight) else SPARSE_PRODUCT if sparse else PRODUCT


@dataclass
class Routing:
    order: Tensor
    offsets: Tensor
    top_k: int
    sparse: bool

    def shrink(self, x: Tensor, flow: Flow, factor: Tensor | None) -> Any:
        return None if factor is None else PRODUCT(x, self.order, self.offsets, self.top_k, flow, factor)

    def product(self, x: Tensor, flow: Flow, weight: Tensor | PackedWeight, *others: Any) -> Any:
        return product_kernel(weight, self.sparse)(x, self.order, self.offsets, self.top_k, flow, weight, *others)

    def outer(self, x: Tensor, flow: Flow, out: Tensor, other: Tensor, is_thin: bool = True) -> Tensor:
        kernel = SPARSE_OUTER if self.sparse and not is_thin else OUTER
        return kernel(x, self.order, self.offsets, self.top_k, flow, out, other)


def forward_pass(routing: Routing, gate: Gate, x: Tensor, weights: Tensor, *parts: Any) -> tuple[Any, ...]:
    """The output, and what backward needs beside the inputs."""
    x, up, down = unit_stride(x), Projection(*parts[:4]), Projection(*parts[4:])
    scales = weights.reshape(-1).index_select(0, routing.order)
    thin_up = routing.shrink(x, "gather", up.lora_a)
    both, hidden = routing.product(x, "gather", up.weight, up.bias, thin_up, up.lora_b, None, gate)
    thin_down = routing.shrink(hidden, "stay", down.lora_a)
    out = routing.product(hidden, "scatter", down.weight, down.bias, thin_down, down.lora_b, scales)
    return out, scales, both, thin_up, thin_down


def backward_pass(
    routing: Routing, gate: Gate, needs: Sequence[bool], grad: Tensor, *saved: Any
) -> list[Tensor | None]:
    """Of x, the weights and the projections' parts."""
    scales, both, thin_up, thin_down, x, *parts = saved
    grad, x, up, down = unit_stride(grad), unit_stride(x), Projection(*parts[:4]), Projection(*parts[4:])
    found = [torch.empty_like(part) if need else None for part, need in zip(parts, needs[2:], strict=True)]
    grad_up, grad_down = Projection(*found[:4]), Projection(*found[4:])  # type: ignore[arg-type]

    back_down = routing.shrink(grad, "gather", _transposed(down.lora_b))
    grad_hidden = routing.product(grad, "gather", down.weight.mT, None, back_down, _transposed(down.lora_a))
    hidden, grad_both, grad_scales = gates.BACKWARD(grad_hidden, both, scales, gate)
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
    if needs[0]:
        grad_x = routing.product(grad_both, "scatter", up.weight.mT, None, back_up, _transposed(up.lora_a))
    grad_weights = torch.empty_like(scales).index_copy_(0, routing.order.long(), grad_scales.to(scales.dtype))
    return [grad_x, grad_weights.view(-1, routing.top_k), *found]


def _transposed(factor: Tensor | None) -> Tensor | None:
    return None if factor is None else factor.mT
