"""A mixture's experts as ordinary linear layers, which is how they are rounded, calibrated and stored."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from trainboost_kit.compat.transformers import apply_gate
from trainboost_kit.contracts.each_expert import run_each
from trainboost_kit.contracts.experts import WEIGHTS, find_experts, is_gated

MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
"""What Mixtral and similar families call an expert's layers on disk."""


def gated_experts(model: nn.Module) -> dict[str, Any]:
    return {name: experts for name, experts in find_experts(model).items() if is_gated(experts)}


def disk_names(model: PreTrainedModel) -> dict[str, str]:
    patterns = (pattern for each in get_model_conversion_mapping(model) for pattern in each.source_patterns)
    return MIXTRAL_NAMES if any("w1" in pattern for pattern in patterns) else {name: name for name in MIXTRAL_NAMES}


def expert_count(experts: Any) -> int:
    return len(experts.down_proj)


def expert_parameters(experts: Any, index: int) -> dict[str, Tensor]:
    return {name: getattr(experts, name)[index] for name in experts._parameters}


def linear_layers(experts: Any, parameters: Mapping[str, Tensor], split: bool) -> dict[str, nn.Linear]:
    """The layers of one expert, from its `parameters`. With `split`, gate and up are two layers."""
    layers = {}
    for name in WEIGHTS:
        weight, bias = parameters[name], parameters.get(f"{name}_bias")
        weight, rows = weight.t() if experts.is_transposed else weight, {name: slice(None)}
        if split and name == "gate_up_proj":
            rows = dict(zip(("gate_proj", "up_proj"), gate_and_up(experts, len(weight)), strict=True))
        for part, each in rows.items():
            layers[part] = layer = nn.Linear(weight.shape[1], len(weight[each]), bias=False, device="meta")
            layer.weight = nn.Parameter(weight[each].detach(), requires_grad=False)
            if bias is not None:
                layer.bias = nn.Parameter(bias[each].detach().clone())
    return layers


def gate_and_up(experts: Any, outputs: int) -> tuple[slice, slice]:
    """Where each lies among the outputs of `gate_up_proj`."""
    if experts.is_concatenated:
        return slice(outputs // 2), slice(outputs // 2, None)
    return slice(0, None, 2), slice(1, None, 2)


def join(experts: Any, parts: list[Tensor], dim: int) -> Tensor:
    """Joins the gate's and the up projection's outputs along `dim`, in the order that these experts have them."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts, dim) if experts.is_concatenated else torch.stack(parts, dim + 1).flatten(dim, dim + 1)


def move_to_meta(experts: nn.Module) -> None:
    """Drops the parameters' values. Their order and shapes stay readable."""
    for name, parameter in experts._parameters.items():
        if parameter is not None:
            vars(experts)[name], experts._parameters[name] = parameter.detach().to("meta"), None


class SplitExperts(nn.ModuleList):
    """For calibration. Its state dict has the keys of a per-expert checkpoint."""

    def __init__(self, experts: Any, names: Mapping[str, str]) -> None:
        super().__init__()
        for index in range(expert_count(experts)):
            layers = linear_layers(experts, expert_parameters(experts, index), split=True)
            self.append(nn.ModuleDict({names[part]: layer for part, layer in layers.items()}))
        move_to_meta(experts)
        vars(self)["_stock"] = experts

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        return run_each(self._run, hidden_states, *routing, **named)

    def _run(self, expert: int, x: Tensor) -> Tensor:
        (gate, up, down), stock = self[expert].children(), vars(self)["_stock"]
        return down(apply_gate(stock, join(stock, [gate(x), up(x)], 1)))


def split_experts(model: PreTrainedModel) -> None:
    names = disk_names(model)
    for name, experts in gated_experts(model).items():
        model.set_submodule(name, SplitExperts(experts, names))
