"""Activation budgets that put a batch at each level of saving."""

from typing import Any

from trainboost import AccelerationFramework
from trainboost_kit.contracts.head import Model, causal_lm
from trainboost_kit.models.activations import Estimate
from trainboost_kit.models.footprint import Footprint, Step

LEVELS = {"all": set(), "some": {"recomputation"}, "tiles": {"tiles"}}
LEVELS["least"] = {"recomputation", "tiles", "offloading"}
"""Each level, and the patches that must run at it."""


def budget_for(level: str, estimate: Estimate) -> int:
    whole = estimate.layer_inputs + estimate.whole.reserve
    budgets = {"all": estimate.everything * 3 // 2, "some": whole + estimate.whole.saved // 2, "tiles": whole - 1}
    return budgets.get(level, estimate.least)


def estimate_for(model: Model, rows: int, length: int, others: dict[str, Any], **step: Any) -> Estimate:
    """Under the plugins in `others`, the keys of the section `training`."""
    effects = AccelerationFramework({"plugins": {"training": others}}).memory_effects if others else frozenset()
    step = {"is_on_cpu": True, "effects": effects, "needs_logits": "fused_ops_and_kernels" not in others, **step}
    return Estimate(Footprint.of_model(causal_lm(model)), Step(rows, length, **step))
