"""A token's chosen experts, weighted and summed. For one choice, with weight s and expert e:

    both = x U^T + bias        hidden = gate(both)        y += s (hidden D^T + bias)

Under LoRA, each of U and D is W + B A, which is never built: x (W + B A)^T = x W^T + (x A^T) B^T. Backward goes
the same way, dy (W + B A) = dy W + (dy B) A, and those thin results give dA and dB.

Backward keeps x, `both` and the thin results. It rebuilds `hidden`, and never needs an expert's unweighted output:

    ds = dy . (hidden D^T + bias) = (dy D) . hidden + dy . bias
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.contracts.experts import PackedStack
from trainboost_kit.kernels.ops import unit_stride, without_autocast
from trainboost_moe.ops import gate as gates
from trainboost_moe.ops.dispatch import Routing
from trainboost_moe.ops.gate import Gate
from trainboost_moe.ops.products import Flow, PackedWeight


class ExpertProjection(NamedTuple):
    weight: Tensor | PackedWeight | PackedStack
    """`[experts, outputs, inputs]`, with any strides."""
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    """`[experts, rank, inputs]`"""
    lora_b: Tensor | None = None
    """`[experts, outputs, rank]`"""
    lora_scale: float = 1.0
    """What multiplies `lora_a`. The passes take a `lora_a` that it has multiplied already."""


def forward_pass(routing: Routing, gate: Gate, x: Tensor, scales: Tensor, up: Any, down: Any) -> tuple[Any, ...]:
    """The output, and what backward needs beside the inputs. `scales` are the router's weights, sorted."""
    x = unit_stride(x)
    thin_up = routing.shrink(x, "gather", up.lora_a)
    if gate == gates.SQUARED_RELU:
        hidden = gates.squared_relu(both := routing.product(x, "gather", up.weight, up.bias, thin_up, up.lora_b))
    else:
        both, hidden = routing.product(x, "gather", up.weight, up.bias, thin_up, up.lora_b, None, gate)
    thin_down = routing.shrink(hidden, "stay", down.lora_a)
    out = routing.product(hidden, "scatter", down.weight, down.bias, thin_down, down.lora_b, scales)
    return out, both, thin_up, thin_down


@without_autocast
def backward_pass(
    grad: Tensor, routing: Routing, gate: Gate, needs_x: bool, kept: Any, projections: Any, found: list[Any]
) -> tuple[Tensor | None, Tensor]:
    """The gradients of x and of the router's weights. Those of the projections' eight parts go into `found`."""
    (x, scales, both, thin_up, thin_down), (up, down) = kept, projections
    grad, x = unit_stride(grad), unit_stride(x)
    grad_up, grad_down = ExpertProjection(*found[:4]), ExpertProjection(*found[4:])

    back_down = routing.shrink(grad, "gather", _transposed(down.lora_b))
    grad_hidden = routing.product(grad, "gather", down.weight.mT, None, back_down, _transposed(down.lora_a))
    needs_hidden = grad_down.weight is not None or grad_down.lora_a is not None
    inputs = grad_hidden, both, scales, routing.order
    hidden, grad_both, grad_weights = (
        gates.squared_relu_backward(*inputs, needs_hidden)
        if gate == gates.SQUARED_RELU
        else gates.BACKWARD(*inputs, gate, needs_hidden)
    )
    del grad_hidden, inputs
    if down.bias is not None:
        grad_weights.index_add_(
            0, routing.order, routing.shrink(grad, "gather", down.bias[:, None])[:, 0].to(scales.dtype)
        )
    if isinstance(grad_down.weight, Tensor):
        routing.outer(grad, "gather", grad_down.weight.mT, hidden, is_thin=False)
    if grad_down.bias is not None:
        _sum_rows(routing, grad, "gather", grad_down.bias, scales)
    if grad_down.lora_a is not None:
        routing.outer(hidden, "stay", grad_down.lora_a, back_down, down.lora_scale)
    if grad_down.lora_b is not None:
        weighted = torch.mul(thin_down, scales[:, None], out=torch.empty_like(thin_down))
        routing.outer(grad, "gather", grad_down.lora_b.mT, weighted)
    del hidden

    back_up = routing.shrink(grad_both, "stay", _transposed(up.lora_b))
    if isinstance(grad_up.weight, Tensor):
        routing.outer(x, "gather", grad_up.weight, grad_both, is_thin=False)
    if grad_up.bias is not None:
        _sum_rows(routing, grad_both, "stay", grad_up.bias, torch.ones_like(scales))
    if grad_up.lora_a is not None:
        routing.outer(x, "gather", grad_up.lora_a, back_up, up.lora_scale)
    if grad_up.lora_b is not None:
        routing.outer(grad_both, "stay", grad_up.lora_b.mT, thin_up)
    grad_x = None
    if needs_x:
        grad_x = routing.product(grad_both, "scatter", up.weight.mT, None, back_up, _transposed(up.lora_a))
    return grad_x, grad_weights.view(-1, routing.top_k)


def _sum_rows(routing: Routing, x: Tensor, flow: Flow, out: Tensor, scales: Tensor) -> None:
    """Each expert's weighted sum of rows. It is taken 8 times over, since a GPU is slow to load a single column."""
    columns = x.new_empty(len(scales), 8).copy_(scales[:, None])
    out.copy_(routing.outer(x, flow, out.new_empty(len(out), 8, out.shape[1]), columns)[:, 0])


def _transposed(factor: Tensor | None) -> Tensor | None:
    return None if factor is None else factor.mT
