"""Passes PEFT's LoRA on a mixture's experts to their forward as factors, so that W + BA is never built.

PEFT wraps the experts once for each adapted weight. Our patch of that wrapper leaves its factors in an inbox on the
experts. Under torch.compile it passes them as a keyword argument, because a checkpointed region may change nothing
outside itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost.errors import UnsupportedModelError
from trainboost.report import PatchRecord
from trainboost_kit.compat.peft import stock_name, swaps_features
from trainboost_kit.contracts.experts import UNGATED_WEIGHTS, WEIGHTS
from trainboost_kit.patching.patches import LeaveStock, installed_patch, patch_module
from trainboost_kit.patching.plans import PlannedPatch
from trainboost_kit.patching.threads import PerThread, in_this_thread

_INBOX = "_trainboost_factors"
_KEYWORD = "trainboost_factors"
_INACTIVE = "adapters are disabled, merged or mixed"


class Factors(NamedTuple):
    """Expert e's weight, as `[outputs, inputs]`, gains `scale * b[e] @ a[e]`."""

    a: Tensor
    b: Tensor
    scale: float


@dataclass
class _Inbox:
    name: str
    record: PatchRecord
    fallback_reason: Callable[[Any], str | None] | None
    factors = PerThread[dict[str, Factors] | None](None)


def accept_factors(
    model: nn.Module, name: str, record: PatchRecord, fallback_reason: Callable[[Any], str | None] | None = None
) -> None:
    """From now on, the adapters on the experts `name` pass their factors to the experts' forward.

    That forward must call `take_factors`, unless `fallback_reason(experts)` gives a reason to leave the call to PEFT.
    """
    path = stock_name(name)
    vars(model.get_submodule(name))[_INBOX] = _Inbox(path, record, fallback_reason)
    # Adapters may be added later, so the experts' parent looks for new ones before each call.
    parent = model.get_submodule(path.rpartition(".")[0])
    for module, hook in ((parent, _before_parent), (getattr(model, "base_model", model), _before_backbone)):
        if hook not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(hook)
    _patch_wrappers(parent)


def take_factors(experts: nn.Module, kwargs: dict[str, Any]) -> dict[str, Factors]:
    """The current call's factors, by weight name. It removes them from `kwargs`, that call's keyword arguments."""
    factors = {**kwargs.pop(_KEYWORD, {})}
    if waiting := experts.__dict__[_INBOX].factors:
        factors |= waiting
        waiting.clear()
    return factors


def _before_parent(parent: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _patch_wrappers(parent)


def _before_backbone(backbone: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        _patch_all_wrappers(backbone)


@torch.compiler.assume_constant_result  # so that it really runs, once, and the layers are traced with their patches
def _patch_all_wrappers(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if _before_parent in module._forward_pre_hooks.values():
            _patch_wrappers(module)


def _patch_wrappers(parent: Any) -> None:
    for wrapper in parent._modules.values():
        if wrapper is None or "parameter_name" not in wrapper.__dict__:
            continue
        inbox = wrapper.get_base_layer().__dict__.get(_INBOX)
        while inbox is not None and "parameter_name" in wrapper.__dict__:  # one for each adapted weight, nested
            patch = installed_patch(wrapper, _FactoredLora)
            if (patch is None or patch.record is not inbox.record) and _FactoredLora.matches(wrapper):
                name = f"{inbox.name}.{wrapper.parameter_name}"
                try:
                    patch_module(wrapper, _FactoredLora, inbox.record)
                    inbox.record.patched.append(name)
                except LeaveStock as reason:
                    inbox.record.left[name] = str(reason)
            wrapper = wrapper.base_layer


class _ExpertsPlan(NamedTuple):
    fallback_reason: str | None
    experts: Any = None
    adapters: tuple[tuple[Any, Any, float], ...] = ()
    """The A and B modules of each active one, and its scale."""


class _FactoredLora(PlannedPatch[_ExpertsPlan]):
    compiles = replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        name = getattr(module, "parameter_name", None)
        return name in WEIGHTS + UNGATED_WEIGHTS and hasattr(module, "get_delta_factors")

    def make_plan(self, layer: Any) -> _ExpertsPlan:
        experts, names = layer.get_base_layer(), [name for name in layer.active_adapters if name in layer.lora_A]
        if layer.disable_adapters or layer.merged or not names:
            return _ExpertsPlan(_INACTIVE)
        if (inbox := experts.__dict__.get(_INBOX)) is None:
            return _ExpertsPlan("the experts were replaced")
        adapters = tuple([(layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names])
        return _ExpertsPlan(
            None if inbox.fallback_reason is None else inbox.fallback_reason(experts), experts, adapters
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, (reason, experts, adapters) = self.module, self.plan()
        reason = _INACTIVE if "adapter_names" in kwargs else reason
        self.record.count(reason)
        if reason:
            return self.stock(*args, **kwargs)
        inbox, active = experts.__dict__[_INBOX], [self._factors(experts, *each) for each in adapters]
        factors = active[0]
        if len(active) > 1:  # their sum is one adapter of a higher rank
            a, b = torch.cat([each.scale * each.a for each in active], 1), torch.cat([each.b for each in active], 2)
            factors = Factors(a, b, 1.0)
        if torch.compiler.is_compiling():
            passed = {**kwargs.pop(_KEYWORD, {}), layer.parameter_name: factors}
            return layer.base_layer(*args, **kwargs, **{_KEYWORD: passed})
        waiting = inbox.factors or {}  # the wrappers around this one have left theirs
        waiting[layer.parameter_name] = factors
        with in_this_thread(inbox, "factors", waiting):
            out = layer.base_layer(*args, **kwargs)
        if layer.parameter_name in waiting:
            raise UnsupportedModelError(
                f"Something replaced the forward of {inbox.name}, so its LoRA was lost. Restore that forward."
            )
        return out

    def _factors(self, experts: Any, lora_a: Any, lora_b: Any, scale: float) -> Factors:
        """Views of PEFT's parameters. Its own `get_delta_factors` also casts them, which costs launches."""
        layer, a, b = self.module, lora_a.weight, lora_b.weight
        a = a.reshape(layer.num_experts, -1, a.shape[1])
        b = b.reshape(b.shape[0], -1, layer.num_experts).permute(2, 0, 1)
        if swaps_features(layer) == experts.is_transposed:
            a, b = b.mT, a.mT
        return Factors(a, b, scale)
