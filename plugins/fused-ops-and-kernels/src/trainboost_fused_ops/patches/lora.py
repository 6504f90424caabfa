"""PEFT's LoRA layers, over any base layer, alone or together with those that read the same input."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from trainboost import PatchRecord
from trainboost_fused_ops.patches.layer_plan import LayerPlan, plan_layers
from trainboost_fused_ops.patches.together import ProjectionPatch, Run
from trainboost_kit.compat.peft import force_adapter
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.patching.patches import LeaveStock
from trainboost_kit.patching.plans import PlannedPatch
from trainboost_kit.patching.probing import agree, probing, random_linear, random_tensor, stand_in


class LoraPatch(ProjectionPatch, PlannedPatch[LayerPlan]):
    compiles = replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        is_on_experts = getattr(module, "num_experts", 1) > 1  # whatever runs the experts patches their adapters
        return {"base_layer", "lora_A", "lora_B"} <= module._modules.keys() and not is_on_experts

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        adapters = list(self.module.lora_A.values())
        adapts_parameter = hasattr(module, "parameter_name")  # `target_parameters`, whose base may be any module
        if adapts_parameter or not adapters or not all(isinstance(adapter, nn.Linear) for adapter in adapters):
            raise LeaveStock("not an adapter on a linear layer")
        with probing():
            twin = stand_in(
                module,
                base_layer=random_linear(6, 5),
                lora_A=nn.ModuleDict({"probe": random_linear(6, 2, bias=False)}),
                lora_B=nn.ModuleDict({"probe": random_linear(2, 5, bias=False)}),
                lora_dropout=nn.ModuleDict({"probe": nn.Identity()}),
            )
            force_adapter(twin, "probe")
            vars(twin).update(scaling={"probe": 0.7}, merged_adapters=[], lora_variant={})
            x = random_tensor(2, 3, 6)
            ours = partial(self.make_plan(twin).run, x)
            if not agree(partial(twin, x), ours, [x, *twin.lora_A.parameters()]):
                raise LeaveStock("it computes something other than plain LoRA")

    def make_plan(self, module: nn.Module) -> LayerPlan:
        return plan_layers([module])

    def plan_run(self, layers: Sequence[Any]) -> Run:
        return plan_layers(layers).run_together

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A transform hides whether the base weight trains.
        reason = "a torch.func transform is running" if is_in_functorch() else self.fallback_reason(*args, **kwargs)
        if not reason and (out := self.shared_output(args[0])) is not None:
            self.record.count()
            return out
        plan = self.plan()
        self.record.count(plan.fallback_reason or reason)
        if plan.fallback_reason or reason:
            return self.stock(*args, **kwargs)
        return plan.run(args[0])
