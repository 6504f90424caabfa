"""Where the plugins that store a mixture's experts and those that run them meet.

Experts are a module of transformers' experts interface. Its weights may be packed, and LoRA may reach it as factors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from trainboost.errors import UnsupportedModelError
from trainboost.kit.patching import LeaveStock, Patch, installed_patch, patch_module
from trainboost.kit.structure import stock_name
from trainboost.report import PatchRecord

WEIGHTS = ("gate_up_proj", "down_proj")

_INBOX = "_trainboost_factors"


@runtime_checkable
class PackedExperts(Protocol):
    """Experts whose frozen weights are never all dense at once."""

    def dense_weight(self, name: str, expert: int, dtype: torch.dtype) -> Tensor:
        """One expert's part of one of `WEIGHTS`, as `[outputs, inputs]`."""


class Factors(NamedTuple):
    """Expert e's weight, as `[outputs, inputs]`, gains `b[e] @ a[e]`."""

    a: Tensor
    b: Tensor


def find_experts(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if {"has_gate", "is_transposed"} <= vars(each).keys()}


def is_gated(experts: Any) -> bool:
    """Whether each expert is one product, the gate, and another product."""
    return experts.has_gate and not getattr(experts, "has_post_expert_norm", False)


def routing_of(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
    """The router's indices and weights. Families name and order them differently, so their dtypes tell them apart."""
    indices, weights = sorted((*args, *kwargs.values()), key=Tensor.is_floating_point)
    return indices, weights


def accept_factors(
    model: nn.Module, name: str, record: PatchRecord, objection: Callable[[Any], str | None] | None = None
) -> None:
    """From now on, PEFT's adapters on these experts hand over their factors, and never build W + BA.

    The experts' forward must call `take_factors`, unless `objection(experts)` gives a reason to leave a call to PEFT.
    """
    place = stock_name(name)
    vars(model.get_submodule(name))[_INBOX] = _Inbox(place, record, objection)
    # Adapters may come at any time, and wrap the experts. Their block sees them before they first run.
    block = model.get_submodule(place.rpartition(".")[0])
    if _patch_adapters not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(_patch_adapters)


def take_factors(experts: nn.Module) -> dict[str, Factors]:
    """The adapters of the call that is under way, by weight."""
    inbox = vars(experts)[_INBOX]
    factors, inbox.factors = inbox.factors, {}
    return factors


@dataclass
class _Inbox:
    name: str
    record: PatchRecord
    objection: Callable[[Any], str | None] | None
    factors: dict[str, Factors] = field(default_factory=dict)


def _patch_adapters(block: nn.Module, args: Any) -> None:
    for layer in block.children():
        inbox = vars(layer.get_base_layer()).get(_INBOX) if hasattr(layer, "parameter_name") else None  # type: ignore[operator]
        if inbox is None or (inbox.objection and torch.compiler.is_compiling()):
            continue
        wrapper: Any = layer
        while hasattr(wrapper, "parameter_name"):  # one for each adapted weight, nested
            patch, name = installed_patch(wrapper), f"{inbox.name}.{wrapper.parameter_name}"
            if _FactoredLora.concerns(wrapper) and (patch is None or patch.record is not inbox.record):
                try:
                    patch_module(wrapper, _FactoredLora, inbox.record)
                    inbox.record.patched.append(name)
                except LeaveStock as reason:
                    inbox.record.left[name] = str(reason)
            wrapper = wrapper.base_layer


class _FactoredLora(Patch):
    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        return getattr(module, "parameter_name", None) in WEIGHTS and hasattr(module, "get_delta_factors")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        experts = self.module.get_base_layer()
        if torch.compiler.is_compiling() and isinstance(experts, PackedExperts):  # PEFT's own code can't serve them
            return (self.stock if self.objection(*args, **kwargs) else self.forward)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        layer, experts = self.module, self.module.get_base_layer()
        if layer.disable_adapters or layer.merged or "adapter_names" in kwargs or not self._active():
            return "adapters are disabled, merged or mixed"
        if (inbox := vars(experts).get(_INBOX)) is None:
            return "the experts were replaced"
        return inbox.objection and inbox.objection(experts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer, experts = self.module, self.module.get_base_layer()
        inbox, pairs = vars(experts)[_INBOX], []
        for adapter in self._active():
            left, right, scale = layer.get_delta_factors(adapter)
            a, b = (left.mT, right.mT) if experts.is_transposed else (right, left)
            pairs.append(Factors(scale * a, b))
        joined = pairs[0] if len(pairs) == 1 else Factors(*map(torch.cat, zip(*pairs, strict=True), (1, 2)))
        inbox.factors[layer.parameter_name] = joined
        try:
            out = layer.base_layer(*args, **kwargs)
        finally:
            is_ignored = inbox.factors.pop(layer.parameter_name, None) is not None
        if is_ignored:
            raise UnsupportedModelError(
                f"Something replaced the forward of {inbox.name}, so its LoRA was lost. Undo that."
            )
        return out

    def _active(self) -> list[str]:
        return [name for name in self.module.active_adapters if name in self.module.lora_A]
