"""PEFT's private names."""

from typing import Any


def swaps_features(layer: Any) -> bool:
    """Whether an adapter on a parameter has its inputs and outputs the other way round."""
    return layer._did_swap_in_out_features


def force_adapter(layer: Any, name: str) -> None:
    """Make it the only active one, without `set_adapter`'s changes to `requires_grad`."""
    vars(layer).update(_active_adapter=[name], _disable_adapters=False)


def stock_name(name: str) -> str:
    """A module's name as it was before any adapter wrapped it."""
    return name.replace(".base_layer", "")
