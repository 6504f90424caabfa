"""Runs a mixture one expert at a time, for plugins whose experts are never all dense at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trainboost_kit.compat.transformers import apply_gate
from trainboost_kit.contracts.expert_lora import take_factors
from trainboost_kit.contracts.experts import routing_of


def run_each(expert: Callable[[int, Tensor], Tensor], x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """The router's weighted sum of `expert(index, rows)`, over the experts that have tokens."""
    (indices, weights), out = routing_of(*routing, **named), torch.zeros_like(x)
    for index in indices.unique().tolist():
        token, choice = torch.where(indices == index)
        out.index_add_(0, token, (expert(index, x[token]) * weights[token, choice, None]).to(out.dtype))
    return out


def run_gated(
    experts: Any, matmul: Callable[[str, int, Tensor], Tensor], x: Tensor, *routing: Tensor, **named: Any
) -> Tensor:
    """The whole forward of gated experts that accept factors, with their biases and LoRA.

    `matmul(name, index, rows)` multiplies by one expert's part of the frozen weight `name`.
    """
    factors = take_factors(experts, named)

    def project(name: str, index: int, rows: Tensor) -> Tensor:
        out = matmul(name, index, rows)
        if experts.has_bias:
            out = out + getattr(experts, f"{name}_bias")[index].to(out.dtype)
        if name in factors:
            a, b, scale = factors[name]
            out = out.add(linear(linear(rows, a[index].to(rows.dtype)), b[index].to(rows.dtype)), alpha=scale)
        return out

    def expert(index: int, rows: Tensor) -> Tensor:
        return project("down_proj", index, apply_gate(experts, project("gate_up_proj", index, rows)))

    return run_each(expert, x, *routing, **named)
