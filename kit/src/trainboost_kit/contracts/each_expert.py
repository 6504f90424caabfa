"""Runs a mixture one expert at a time, for plugins whose experts are never all dense at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trainboost_kit.contracts.experts import Factors, routing_of


def run_each(expert: Callable[[int, Tensor], Tensor], x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    (indices, weights), out = routing_of(*routing, **named), torch.zeros_like(x)
    for index in indices.unique().tolist():
        token, choice = torch.where(indices == index)
        out.index_add_(0, token, (expert(index, x[token]) * weights[token, choice, None]).to(out.dtype))
    return out


def add_small_terms(
    experts: Any, factors: Mapping[str, Factors], name: str, expert: int, x: Tensor, out: Tensor
) -> Tensor:
    """`out` is `x` times one expert's part of the weight `name`. This adds its bias and its LoRA."""
    if experts.has_bias:
        out = out + getattr(experts, f"{name}_bias")[expert].to(out.dtype)
    if name in factors:
        out = out + linear(linear(x, factors[name].a[expert].to(x.dtype)), factors[name].b[expert].to(x.dtype))
    return out
