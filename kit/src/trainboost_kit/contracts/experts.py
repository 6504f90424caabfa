"""The contract between plugins that store a mixture's experts and those that run them.

Experts are a module of transformers' experts interface. Its weights may be packed, and LoRA may reach it as factors.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from trainboost.errors import UnsupportedModelError
from trainboost.report import PatchRecord
from trainboost_kit.compat.peft import swaps_features
from trainboost_kit.models.structure import stock_name
from trainboost_kit.patching.patches import LeaveStock, Patch, installed_patch, patch_module

WEIGHTS = ("gate_up_proj", "down_proj")
UNGATED_WEIGHTS = ("up_proj", "down_proj")

_INBOX = "_trainboost_factors"
_KEYWORD = "trainboost_adapters"


@runtime_checkable
class PackedExperts(Protocol):
    """Experts whose frozen weights are never all dense at once."""

    def dense_weight(self, name: str, expert: int, dtype: torch.dtype) -> Tensor:
        """One expert's part of one of `WEIGHTS`, as `[outputs, inputs]`."""


class PackedStack(NamedTuple):
    """One of `WEIGHTS` for all the experts, as `PackedExperts` may give it from a method `packed_stack(name)`.

    With it, many experts are decoded in one launch, and torch.compile can pass them to an op. The method returns None
    while its tensors aren't whole on their device.
    """

    decoder: str
    """A "module:class" name. That class is a `StackDecoder`, and is built from `form`."""
    form: str
    """One line of text, with all that the decoder needs beside the tensors."""
    tensors: list[Tensor]

    @property
    def shape(self) -> tuple[int, int, int]:
        return _stack_shape(self.decoder, self.form)

    def decode(self, experts: slice, dtype: torch.dtype, offsets: Tensor | None = None) -> Tensor:
        return _decoder(self.decoder, self.form)(self.tensors, experts, dtype, offsets)


class StackDecoder(Protocol):
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""

    def __call__(self, tensors: list[Tensor], experts: slice, dtype: torch.dtype, offsets: Tensor | None) -> Tensor:
        """Those experts' dense weights, with any strides.

        The one at place i has no tokens, and may be left unwritten, if `offsets[i] == offsets[i + 1]`.
        """


@cache
def _decoder(name: str, form: str) -> StackDecoder:
    return resolve_name(name)(form)


@torch.compiler.assume_constant_result
def _stack_shape(name: str, form: str) -> tuple[int, int, int]:
    return _decoder(name, form).shape


def is_packed(experts: nn.Module) -> bool:
    """As `isinstance(experts, PackedExperts)`, but quick, and torch.compile can trace it."""
    return hasattr(experts, "dense_weight")


class Factors(NamedTuple):
    """Expert e's weight, as `[outputs, inputs]`, gains `b[e] @ a[e]`."""

    a: Tensor
    b: Tensor


class Adapter(NamedTuple):
    """The same as views of PEFT's parameters: the weight gains `scale * b[e] @ a[e]`."""

    a: Tensor
    b: Tensor
    scale: float


def find_experts(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if {"has_gate", "is_transposed"} <= vars(each).keys()}


def is_gated(experts: Any) -> bool:
    """Whether each expert is one product, the gate, and another product."""
    return experts.has_gate and not getattr(experts, "has_post_expert_norm", False)


def routing_of(*args: Tensor, **kwargs: Tensor) -> tuple[Tensor, Tensor]:
    """The router's indices and weights. Families name and order them differently, so their dtypes tell them apart."""
    first, second = (*args, *kwargs.values())
    return (second, first) if first.is_floating_point() else (first, second)


def accept_factors(
    model: nn.Module,
    name: str,
    record: PatchRecord,
    fallback_reason: Callable[[Any], str | None] | None = None,
    compiles: bool = False,
) -> None:
    """From now on, PEFT's adapters on these experts hand over their factors, and never build W + BA.

    The experts' forward must call `take_factors`, unless `fallback_reason(experts)` gives a reason to leave a call to PEFT.
    If it `compiles`, torch.compile can trace both, and the forward must pass its keyword arguments to that call.
    """
    place = stock_name(name)
    vars(model.get_submodule(name))[_INBOX] = _Inbox(place, record, fallback_reason, compiles)
    # Adapters may come at any time, and wrap the experts. Their block sees them before they first run.
    block = model.get_submodule(place.rpartition(".")[0])
    if _patch_adapters not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(_patch_adapters)
    backbone: Any = getattr(model, "base_model", model)
    if compiles and _patch_before_tracing not in backbone._forward_pre_hooks.values():
        backbone.register_forward_pre_hook(_patch_before_tracing)
    _patch_adapters(block, ())


def take_adapters(experts: nn.Module, named: dict[str, Any] | None = None) -> dict[str, Adapter]:
    """The adapters of the call that is under way, by weight. `named` are that call's keyword arguments."""
    inbox = experts.__dict__[_INBOX]
    if named is not None and inbox.compiles and torch.compiler.is_compiling():
        return named.pop(_KEYWORD, {})
    adapters, inbox.adapters = inbox.adapters, {}
    return adapters


def take_factors(experts: nn.Module, named: dict[str, Any] | None = None) -> dict[str, Factors]:
    """`take_adapters`, with each scale folded into the factors."""
    return {name: Factors(scale * a, b) for name, (a, b, scale) in take_adapters(experts, named).items()}


@dataclass
class _Inbox:
    name: str
    record: PatchRecord
    fallback_reason: Callable[[Any], str | None] | None
    compiles: bool
    adapters: dict[str, Adapter] = field(default_factory=dict)


def _patch_before_tracing(backbone: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        _patch_every_block(backbone)


@torch.compiler.assume_constant_result  # so it runs once, for real, and the layers are traced with their patches
def _patch_every_block(backbone: nn.Module) -> None:
    for module in backbone.modules():
        if _patch_adapters in module._forward_pre_hooks.values():
            _patch_block(module)


def _patch_adapters(block: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        _patch_block(block)


def _patch_block(block: Any) -> None:
    for wrapper in block._modules.values():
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


class _FactoredLora(Patch):
    compiles = replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return getattr(module, "parameter_name", None) in WEIGHTS + UNGATED_WEIGHTS and hasattr(
            module, "get_delta_factors"
        )

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        layer, experts = self.module, self.module.get_base_layer()
        if layer.disable_adapters or layer.merged or "adapter_names" in kwargs or not self._active():
            return "adapters are disabled, merged or mixed"
        if (inbox := experts.__dict__.get(_INBOX)) is None:
            return "the experts were replaced"
        if torch.compiler.is_compiling() and not inbox.compiles and not is_packed(experts):  # PEFT can't serve those
            return "the call is being compiled"
        return None if inbox.fallback_reason is None else inbox.fallback_reason(experts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        layer, experts = self.module, self.module.get_base_layer()
        inbox, adapters = experts.__dict__[_INBOX], [self._adapter(name, experts) for name in self._active()]
        adapter = adapters[0]
        if len(adapters) > 1:
            a, b = torch.cat([each.scale * each.a for each in adapters], 1), torch.cat([each.b for each in adapters], 2)
            adapter = Adapter(a, b, 1.0)
        if inbox.compiles and torch.compiler.is_compiling():  # a checkpointed region may change nothing outside it
            passed = {**kwargs.pop(_KEYWORD, {}), layer.parameter_name: adapter}
            return layer.base_layer(*args, **kwargs, **{_KEYWORD: passed})
        inbox.adapters[layer.parameter_name] = adapter
        try:
            out = layer.base_layer(*args, **kwargs)
        finally:
            is_ignored = inbox.adapters.pop(layer.parameter_name, None) is not None
        if is_ignored:
            raise UnsupportedModelError(
                f"Something replaced the forward of {inbox.name}, so its LoRA was lost. Undo that."
            )
        return out

    def _adapter(self, name: str, experts: Any) -> Adapter:
        """PEFT's `get_delta_factors` without its casts, which would be launches of their own."""
        layer = self.module
        a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
        a, b = (
            a.reshape(layer.num_experts, -1, a.shape[1]),
            b.reshape(b.shape[0], -1, layer.num_experts).permute(2, 0, 1),
        )
        if swaps_features(layer) == experts.is_transposed:
            a, b = b.mT, a.mT
        return Adapter(a, b, layer.scaling[name])

    def _active(self) -> list[str]:
        return [name for name in self.module.active_adapters if name in self.module.lora_A]
