"""A token's chosen experts, weighted and summed. For one choice, with the router's weight s:

    gate_up = x U^T + bias        hidden = gate(gate_up)        y += s (hidden D^T + bias)

Under LoRA, each of U and D is W + B A, which is never built: x (W + B A)^T = x W^T + (x A^T) B^T. Backward goes
the same way, dy (W + B A) = dy W + (dy B) A, and those low-rank results give dA and dB.

Backward keeps x, `gate_up` and the low-rank results. It rebuilds `hidden`, and needs no expert's unweighted output:

    ds = dy . (hidden D^T + bias) = (dy D) . hidden + dy . bias
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainboost_kit.kernels.tensors import unit_stride
from trainboost_moe.operands import Epilogue, Flow
from trainboost_moe.ops.dispatch import Routing
from trainboost_moe.ops.gate import BACKWARD, Gate, squared_relu, squared_relu_backward


class ExpertProjection(NamedTuple):
    weight: Any
    """`[experts, outputs, inputs]`: a tensor with any strides, or a `WeightStack` (in the passes, a `LazyWeight`)."""
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    """`[experts, rank, inputs]`"""
    lora_b: Tensor | None = None
    """`[experts, outputs, rank]`"""
    lora_scale: float = 1.0
    """The passes take a `lora_a` that is already multiplied by this."""


class Activations(NamedTuple):
    """What backward needs beside the inputs and the routing. All are sorted by expert."""

    scales: Tensor
    """The router's weights."""
    gate_up: Tensor
    low_rank_up: Any
    low_rank_down: Any


def forward_pass(
    x: Tensor, routing: Routing, scales: Tensor, up: ExpertProjection, down: ExpertProjection, gate: Gate | None
) -> tuple[Tensor, Activations]:
    x = unit_stride(x)
    low_rank_up = routing.low_rank(x, "gather", up.lora_a)
    result = routing.product(x, "gather", up.weight, Epilogue(up.bias, low_rank_up, up.lora_b, gate=gate))
    gate_up, hidden = (result, squared_relu(result)) if gate is None else result
    low_rank_down = routing.low_rank(hidden, "sorted", down.lora_a)
    out = routing.product(hidden, "scatter", down.weight, Epilogue(down.bias, low_rank_down, down.lora_b, scales))
    return out, Activations(scales, gate_up, low_rank_up, low_rank_down)


def backward_pass(
    grad: Tensor,
    x: Tensor,
    routing: Routing,
    kept: Activations,
    projections: tuple[ExpertProjection, ExpertProjection],
    gate: Gate | None,
    grads: tuple[ExpertProjection, ExpertProjection],
    needs_x: bool,
) -> tuple[Tensor | None, Tensor]:
    """Returns the gradients of x and of the router's weights, and fills whichever tensors `grads` holds."""
    (up, down), (grad_up, grad_down), scales = projections, grads, kept.scales
    grad, x = unit_stride(grad), unit_stride(x)

    back_down = routing.low_rank(grad, "gather", _transposed(down.lora_b))
    grad_hidden = routing.product(grad, "gather", down.weight.mT, Epilogue(None, back_down, _transposed(down.lora_a)))
    needs_hidden = grad_down.weight is not None or grad_down.lora_a is not None
    inputs = grad_hidden, kept.gate_up, scales, routing.order
    hidden, grad_gate_up, grad_weights = (
        squared_relu_backward(*inputs, needs_hidden) if gate is None else BACKWARD(*inputs, gate, needs_hidden)
    )
    del grad_hidden, inputs
    if down.bias is not None:
        from_bias = routing.low_rank(grad, "gather", down.bias[:, None])[:, 0]
        grad_weights.index_add_(0, routing.order, from_bias.to(scales.dtype))
    if grad_down.weight is not None:
        routing.weight_grad(grad, "gather", grad_down.weight.mT, hidden, is_low_rank=False)
    if grad_down.bias is not None:
        _sum_rows(routing, grad, "gather", grad_down.bias, scales)
    if grad_down.lora_a is not None:
        routing.weight_grad(hidden, "sorted", grad_down.lora_a, back_down, down.lora_scale)
    if grad_down.lora_b is not None:
        weighted = torch.mul(kept.low_rank_down, scales[:, None], out=torch.empty_like(kept.low_rank_down))
        routing.weight_grad(grad, "gather", grad_down.lora_b.mT, weighted)
    del hidden

    back_up = routing.low_rank(grad_gate_up, "sorted", _transposed(up.lora_b))
    if grad_up.weight is not None:
        routing.weight_grad(x, "gather", grad_up.weight, grad_gate_up, is_low_rank=False)
    if grad_up.bias is not None:
        _sum_rows(routing, grad_gate_up, "sorted", grad_up.bias, torch.ones_like(scales))
    if grad_up.lora_a is not None:
        routing.weight_grad(x, "gather", grad_up.lora_a, back_up, up.lora_scale)
    if grad_up.lora_b is not None:
        routing.weight_grad(grad_gate_up, "sorted", grad_up.lora_b.mT, kept.low_rank_up)
    grad_x = None
    if needs_x:
        grad_x = routing.product(grad_gate_up, "scatter", up.weight.mT, Epilogue(None, back_up, _transposed(up.lora_a)))
    return grad_x, grad_weights.view(-1, routing.top_k)


def _sum_rows(routing: Routing, x: Tensor, flow: Flow, out: Tensor, scales: Tensor) -> None:
    """Each expert's weighted sum of rows. It is taken 8 times over, since a GPU is slow to load a single column."""
    columns = x.new_empty(len(scales), 8).copy_(scales[:, None])
    out.copy_(routing.weight_grad(x, flow, out.new_empty(len(out), 8, out.shape[1]), columns)[:, 0])


def _transposed(factor: Tensor | None) -> Tensor | None:
    return None if factor is None else factor.mT
