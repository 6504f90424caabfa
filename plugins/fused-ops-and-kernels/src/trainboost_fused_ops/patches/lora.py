"""PEFT's LoRA layers, over any base layer, alone or together with those that read the same input."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops.version import version
from trainboost_fused_ops.patches.layer_plan import LayerPlan, plan_layers
from trainboost_kit.compat.peft import force_adapter
from trainboost_kit.compat.side_effects import with_side_effects
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.patching.patches import LeaveStock, has_hooks, running_patch
from trainboost_kit.patching.plans import PlannedPatch
from trainboost_kit.patching.probing import agree, probing, random_linear, random_tensor, stand_in


class LoraPatch(PlannedPatch[LayerPlan]):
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A transform hides whether the base weight trains.
        reason = "a torch.func transform is running" if is_in_functorch() else self.fallback_reason(*args, **kwargs)
        shared = _ATTENTION.shared_input
        if not reason and shared is not None and (out := shared.take(self, args[0])) is not None:
            self.record.count()
            return out
        plan = self.plan()
        self.record.count(plan.fallback_reason or reason)
        if plan.fallback_reason or reason:
            return self.stock(*args, **kwargs)
        outs = plan.on_few_rows(args[0])
        return outs[0] if outs else plan.run(args[0])


class Together(NamedTuple):
    """LoRA layers whose work a block may do without calling them."""

    patches: tuple[LoraPatch, ...]
    plan: LayerPlan

    def count(self) -> None:
        for patch in self.patches:
            patch.record.count()


def plan_together(layers: Sequence[nn.Module]) -> Together | None:
    """None unless calling each would run its `LoraPatch` and nothing else."""
    patches: Any = tuple([running_patch(layer) for layer in layers])
    if any(map(has_hooks, layers)) or not all(isinstance(patch, LoraPatch) for patch in patches):
        return None
    return Together(patches, plan_layers(layers))


class SharedInput:
    """Query, key and value projections. The first that is called computes them all, and the others take their result.

    It serves one call of an attention layer. A projection that turns out to have another input computes its own.
    """

    def __init__(self, layers: Together) -> None:
        self._layers = layers
        self._input: Tensor | None = None
        self._state: tuple[object, bool] | None = None
        self._outputs: list[Tensor | None] = []

    def take(self, patch: LoraPatch, x: Tensor) -> Tensor | None:
        patches, plan = self._layers
        if patch not in patches:
            return None
        state = version(x), torch.is_grad_enabled()
        if self._input is None:
            self._input, self._state = x, state
            self._outputs = list(plan.on_few_rows(x) or plan.project(x) or ())
        if not (self._outputs and x is self._input and state == self._state):
            return None
        index = patches.index(patch)
        out, self._outputs[index] = self._outputs[index], None
        return out


class _Attention(threading.local):
    """The attention layer that this thread is running."""

    def __init__(self) -> None:
        self.shared_input: SharedInput | None = None  # not a class's default, on which torch.compile can't guard


_ATTENTION = _Attention()


def share_input(layers: Together | None) -> None:
    """From now on, this thread's calls of these layers share their work. None ends that."""
    with_side_effects(_share, None if layers is None else SharedInput(layers))


def _share(shared_input: SharedInput | None) -> None:
    _ATTENTION.shared_input = shared_input
