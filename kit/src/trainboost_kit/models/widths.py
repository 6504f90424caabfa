"""The widths of a layer's matrix products, read from its weights' shapes. Those may be packed, or meta tensors."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from trainboost_kit.contracts.experts import WEIGHTS, is_gated


class Product(NamedTuple):
    outputs: int
    inputs: int
    copies: int = 1
    """For experts, how many a token is routed to."""
    sums_experts: bool = False
    together: int = 1
    """How many such matrices one product reads."""


@dataclass
class LayerWidths:
    products: list[Product]
    weights: int
    adapted_inputs: int = 0
    ranks: int = 0
    tiled: list[Product] = field(default_factory=list)
    """Those of the `products` that are in `token_by_token` modules."""
    tiled_modules: int = 0
    is_recurrent: bool = False

    @classmethod
    def of(cls, layer: nn.Module, top_k: int) -> "LayerWidths":
        """Call it before any adapter wraps the layer."""
        modules = token_by_token(layer).values()
        whole, tiled = (
            [each for part in parts for module in part.modules() for each in _products(module, top_k)]
            for parts in ([layer], modules)
        )
        is_recurrent = any(isinstance(each, nn.Conv1d) for each in layer.modules())
        return cls(whole, count_weights(layer), tiled=tiled, tiled_modules=len(modules), is_recurrent=is_recurrent)

    def mixer(self) -> "LayerWidths":
        """The part that mixes tokens, attention or a scan: all but what can run in tiles."""
        rest = Counter(self.products) - Counter(self.tiled)
        adapted = min(self.adapted_inputs, sum(each.inputs for each in rest.elements()))
        return replace(self, products=[*rest.elements()], tiled=[], adapted_inputs=adapted)

    def add_adapters(self, layer: nn.Module, top_k: int) -> None:
        adapted: Any
        for adapted in layer.modules():
            for name, down in getattr(adapted, "lora_A", {}).items():
                is_experts = getattr(adapted, "num_experts", 1) > 1
                self.ranks += adapted.r[name] * (top_k if is_experts else 1)
                self.adapted_inputs += down.in_features

    @property
    def largest(self) -> int:
        """The most weights that one product reads."""
        return max((each.outputs * each.inputs * each.together for each in self.products), default=0)

    def all_sides(self) -> list[tuple[int, int]]:
        """Each product's outputs and inputs, if every expert that may run gets a copy of the token."""
        scaled = [(each, max(each.copies, each.together)) for each in self.products]
        return [(each.outputs * copies, each.inputs * copies) for each, copies in scaled]

    def saved_sides(self) -> list[tuple[int, int]]:
        """As backward needs them: only the routed experts run, they share an input, and their outputs are summed."""
        return [
            (2 * outputs, inputs * copies) if sums_experts else (outputs * copies, inputs)
            for outputs, inputs, copies, sums_experts, _ in self.products
        ]


def token_by_token(layer: nn.Module) -> dict[str, nn.Module]:
    """The outermost MLPs and experts, which can run in tiles. A router can't: its logits are collected whole."""
    found: dict[str, nn.Module] = {}
    child: Any
    for name, child in layer.named_children():
        inside = [*child.modules()]
        is_experts = "is_transposed" in vars(child.get_base_layer() if hasattr(child, "get_base_layer") else child)
        is_mlp = type(child).__name__.lower().endswith(("mlp", "feedforward")) and not any(
            isinstance(each, nn.Conv1d) or re.search("Router|Experts|Gating|Attention", type(each).__name__)
            for each in inside
        )
        inner = {f"{name}.{key}": each for key, each in token_by_token(child).items()}
        found |= {name: child} if is_experts or is_mlp else inner
    return found


def count_weights(module: nn.Module, least_dimensions: int = 0) -> int:
    return sum(each.numel() for each in module.parameters() if each.ndim >= least_dimensions)


def _products(module: nn.Module, top_k: int) -> list[Product]:
    facts = vars(module)
    if "in_features" in facts:
        return [Product(facts["out_features"], facts["in_features"])]
    if isinstance(module, nn.ParameterList | nn.Embedding):
        return []
    weights = dict(module.named_parameters(recurse=False))
    if "is_transposed" in facts and is_gated(module):
        weights = {name: getattr(module, name) for name in WEIGHTS}  # packed experts show their dense shapes here
    found = []
    for name, weight in weights.items():
        if weight.ndim < 2 or name.endswith("bias"):
            continue
        is_experts = weight.ndim == 3 and not isinstance(module, nn.Conv1d)
        sides = weight.shape[1:] if is_experts else (weight.shape[:-1].numel(), weight.shape[-1])
        outputs, inputs = sides[::-1] if facts.get("is_transposed") or isinstance(module, Conv1D) else sides
        # Outside transformers' experts interface, every expert may see every token, as in Llama 4.
        together = 1 if "is_transposed" in facts else len(weight)
        found.append(
            Product(outputs, inputs, top_k, "down" in name, together) if is_experts else Product(outputs, inputs)
        )
    return found
