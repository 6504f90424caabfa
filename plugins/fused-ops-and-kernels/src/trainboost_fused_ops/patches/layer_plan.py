"""What LoRA layers run, decided once for each state of their modules.

A plan holds modules and numbers. It reads the weights at each call, so it never keeps one that was swapped out. They
come from the modules' dictionaries, because `nn.Module.__getattr__` is slow.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.lora import add_lora
from trainboost_fused_ops.ops.projections import Addends, Group, project
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels import few_rows
from trainboost_kit.kernels.upcast import Upcast
from trainboost_kit.patching.patches import can_skip, has_hooks, has_own_forward, is_plain_linear, is_plain_tensor

VARIANT = "the adapter is a LoRA variant, such as DoRA"


class Adapter(NamedTuple):
    lora_a: Any
    lora_b: Any
    scale: float
    dropout: float

    def arguments(self) -> tuple[Tensor, Tensor, float, float]:
        return self.lora_a._parameters["weight"], self.lora_b._parameters["weight"], self.scale, self.dropout


class GroupPlan(NamedTuple):
    """Frozen layers, each with an adapter of the same rank and dtype, by field. One op runs them."""

    bases: tuple[Any, ...]
    lora_as: tuple[Any, ...]
    lora_bs: tuple[Any, ...]
    scales: tuple[float, ...]
    """Each over (1 - dropout)."""
    dropouts: tuple[float, ...]
    width: int
    """That of the first layer's input."""
    device: torch.device

    def arguments(self, x: Tensor) -> tuple[Group, Addends, tuple[float, ...]] | None:
        """The op's arguments after `x`, or None if the layers must run apart."""
        # The kernels trust shapes. For an input that doesn't fit, the base layer or `add_lora` raises the error.
        if not (x.is_floating_point() and x.shape[-1] == self.width and x.device == self.device):
            return None
        weights, biases = [], []
        for base in self.bases:
            tensors = base._parameters
            if type(base) is nn.Linear:
                weights.append(DenseWeight(tensors["weight"]))
            elif (packed := base.weight_format(x.shape[:-1].numel())) is not None:
                weights.append(packed)
            else:
                return None
            biases.append(tensors.get("bias"))
        lora_as = tuple([each._parameters["weight"].contiguous() for each in self.lora_as])
        lora_bs = tuple([each._parameters["weight"].contiguous() for each in self.lora_bs])
        return Group(lora_as, lora_bs, self.scales, tuple(weights)), tuple(biases), self.dropouts


class LayerPlan(NamedTuple):
    """What one LoRA layer runs, or several whose work a block does."""

    bases: tuple[Any, ...]
    adapters: tuple[tuple[Adapter, ...], ...]
    """For each layer, its active ones."""
    fallback_reason: str | None = None
    """Why PEFT must run the layers, if it must."""
    group: GroupPlan | None = None
    """The bases with their first adapters, if one op can run them all."""
    takes_few_rows: bool = False

    def run(self, x: Tensor) -> Tensor:
        """The output of a single layer."""
        outs, adapters = self.run_together(x), self.adapters[0]
        out, adapters = (outs[0], adapters[1:]) if outs else (self.bases[0](x), adapters)
        for adapter in adapters:
            lora_a, lora_b, scale, dropout = adapter.arguments()
            out = add_lora(out, x, lora_a, lora_b, scale, dropout=dropout)
        return out

    def run_together(self, x: Tensor) -> Sequence[Tensor] | None:
        """Each base's output with its first adapter's, if one call can compute them now."""
        if self.takes_few_rows and few_rows.has_few_rows(x) and (outs := self._on_few_rows(x)):
            return outs
        arguments = None if self.group is None else self.group.arguments(x)
        return None if arguments is None else project(x, *arguments)

    def _on_few_rows(self, x: Tensor) -> Sequence[Tensor] | None:
        layers = []
        for base, adapters in zip(self.bases, self.adapters, strict=True):
            tensors = base._parameters
            weight, addend = (None, base(x)) if _has_own_kernel(base) else (tensors["weight"], tensors["bias"])
            lora_a, lora_b, scale, dropout = adapters[0].arguments() if adapters else (None, None, 0.0, 0.0)
            mask = draw_mask(x, dropout, torch.bool)
            layers.append(few_rows.Layer(weight, addend, lora_a, lora_b, scale / (1 - dropout), mask))
        return few_rows.multiply(x, layers)


def plan_layers(layers: Sequence[Any]) -> LayerPlan:
    """For PEFT's LoRA layers. Several get a plan only for what does all their work in one call."""
    bases, found = tuple([layer._modules["base_layer"] for layer in layers]), [_find_adapters(each) for each in layers]
    adapters = tuple([each for each, _ in found])
    for _, reason in found:
        if reason:
            return LayerPlan(bases, adapters, reason)
    has_several = any(len(each) > 1 for each in adapters)
    takes_few_rows = not has_several and all(
        is_plain_linear(base) or (each and _has_own_kernel(base)) for base, each in zip(bases, adapters, strict=True)
    )
    can_group = all(adapters) and all(map(_is_frozen, bases)) and not (has_several and len(layers) > 1)
    group = _plan_group(bases, tuple([each[0] for each in adapters])) if can_group else None
    return LayerPlan(bases, adapters, None, group, takes_few_rows)


def _plan_group(bases: tuple[Any, ...], adapters: tuple[Adapter, ...]) -> GroupPlan | None:
    first = adapters[0].arguments()[0]
    for lora_a, lora_b, _, _ in [each.arguments() for each in adapters]:
        is_alike = lora_a.dtype == lora_b.dtype == first.dtype and lora_a.device == lora_b.device == first.device
        if not is_alike or lora_a.shape[0] != first.shape[0]:
            return None
    lora_as, lora_bs, _, dropouts = zip(*adapters, strict=True)
    scales = tuple([float(each.scale) / (1 - each.dropout) for each in adapters])
    return GroupPlan(bases, lora_as, lora_bs, scales, dropouts, first.shape[1], first.device)


def _is_packed(base: Any) -> bool:
    return hasattr(type(base), "weight_format")


def _has_own_kernel(base: Any) -> bool:
    """For few rows."""
    return _is_packed(base) or type(base._parameters.get("weight")) is Upcast


def _is_frozen(base: Any) -> bool:
    """Whether the base doesn't train, and multiplying by its weight does all that calling it would."""
    weight, bias = base._parameters.get("weight"), base._parameters.get("bias")
    if bias is not None and (bias.requires_grad or not is_plain_tensor(bias)):
        return False
    if is_plain_linear(base):
        return not weight.requires_grad
    if has_hooks(base) or has_own_forward(base):
        return False
    if type(base) is nn.Linear:  # a block gives its weights only to PyTorch's products, so they may be on disk
        return not torch.compiler.is_compiling() and isinstance(weight, DeferredTensor)
    return _is_packed(base)


def _find_adapters(layer: Any) -> tuple[tuple[Adapter, ...], str | None]:
    """The active adapters, or none and the reason why PEFT must run them."""
    if layer.merged:
        return (), "adapters are merged"
    if layer.disable_adapters:  # as in a reference pass
        return (), None
    children, found = layer._modules, []
    for name in layer.active_adapters:
        if name not in children["lora_A"]._modules:
            continue
        lora_a, lora_b = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
        dropout = children["lora_dropout"]._modules[name]
        if name in layer.lora_variant:
            return (), VARIANT
        if not (is_plain_linear(lora_a) and is_plain_linear(lora_b)) or not can_skip(dropout):
            return (), "the adapter is sharded or has hooks"
        if lora_a._parameters.get("bias") is not None or lora_b._parameters.get("bias") is not None:
            return (), "the adapter has a bias"
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        if type(dropout) not in (nn.Identity, nn.Dropout) or rate >= 1:
            return (), "the adapter's dropout is not nn.Dropout with p < 1"
        if isinstance(layer.scaling[name], Tensor):
            return (), "the adapter's scale is a tensor"
        found.append(Adapter(lora_a, lora_b, layer.scaling[name], rate))
    return tuple(found), None
