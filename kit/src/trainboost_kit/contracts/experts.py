"""The contract between plugins that store a mixture's experts and those that run them.

Experts are a module of transformers' experts interface, whose weights may be packed. expert_lora.py has their LoRA.
"""

from typing import Any

from torch import Tensor, nn

WEIGHTS = ("gate_up_proj", "down_proj")
UNGATED_WEIGHTS = ("up_proj", "down_proj")


def is_packed(experts: nn.Module) -> bool:
    """Whether the experts' frozen weights are never all dense at once.

    Such a module's `dense_weight(name, expert, dtype)` gives one expert's part of one of `WEIGHTS`, as
    `[outputs, inputs]`. It may also have `weight_stack(name)`, which gives all the experts' as a `frozen.WeightStack`,
    or None while its tensors aren't whole on their device. A stack can be dequantised in one launch, and compiled.
    """
    return hasattr(experts, "dense_weight")


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules that use transformers' experts interface, by name."""
    return {name: each for name, each in model.named_modules() if {"has_gate", "is_transposed"} <= vars(each).keys()}


def is_gated(experts: Any) -> bool:
    """Whether each expert is one product, the gate, and another product."""
    return experts.has_gate and not getattr(experts, "has_post_expert_norm", False)


def routing_of(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
    """The router's indices and weights. Families name and order them differently, so their dtypes tell them apart."""
    first, second = (*args, *kwargs.values())
    return (second, first) if first.is_floating_point() else (first, second)
