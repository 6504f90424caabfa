"""PEFT's LoRA layers, over any base layer. Adapters can be switched at any time, so each call is judged afresh.

That happens seven times a layer, so this file reads a module's dictionaries: `nn.Module.__getattr__` is slow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops import few_rows
from trainboost_fused_ops.ops.lora import add_lora, lora_linear
from trainboost_fused_ops.ops.projections import Projection, can_group, dense_weight, project
from trainboost_kit.compat.peft import force_adapter
from trainboost_kit.compat.torch import version_of
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.contracts.frozen import FrozenWeight
from trainboost_kit.patching.patches import (
    LeaveStock,
    Patch,
    has_hooks,
    has_own_forward,
    is_plain_linear,
    is_plain_tensor,
    running_patch,
)
from trainboost_kit.patching.probing import agree, probing, random_linear, random_tensor, stand_in

Adapter = tuple[Tensor, Tensor, float, float]
"""A, B, the scale and the dropout rate."""

VARIANT = "the adapter is a LoRA variant, such as DoRA"


class LoraPatch(Patch):
    compiles = replaces = True
    shared_input: "SharedInput | None" = None
    """Set while the attention layer that owns this projection runs."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        is_on_experts = (
            getattr(module, "num_experts", 1) > 1
        )  # adapters on experts are patched by whatever runs the experts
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
            ours = partial(_run, twin.base_layer, _find_adapters(twin)[0], x)
            if not agree(partial(twin, x), ours, [x, *twin.lora_A.parameters()]):
                raise LeaveStock("it computes something other than plain LoRA")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reason = self.fallback_reason(*args, **kwargs)
        if not reason and self.shared_input is not None and (out := self.shared_input.take(self, args[0])) is not None:
            self.record.count()
            return out
        if not reason and few_rows.has_few_rows(args[0]) and (outs := _on_few_rows([self], args[0])):
            self.record.count()
            return outs[0]
        adapters, unfit = _find_adapters(self.module)
        self.record.count(unfit or reason)
        if unfit or reason:
            return self.stock(*args, **kwargs)
        return _run(self.module._modules["base_layer"], adapters, args[0])


class SharedInput:
    """Query, key and value projections. The first that is called computes them all, and the others take their result.

    A projection that turns out to have another input computes its own.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        self._patches = [patch for patch in map(_live_patch, layers) if patch is not None]
        self._input: Tensor | None = None
        self._state: tuple[int, bool] | None = None
        self._outputs: dict[LoraPatch, Tensor] = {}

    def __enter__(self) -> None:
        for patch in self._patches if len(self._patches) > 1 else ():
            patch.shared_input = self

    def __exit__(self, *error: object) -> None:
        for patch in self._patches:
            patch.shared_input = None

    def take(self, patch: LoraPatch, x: Tensor) -> Tensor | None:
        state = 0 if x.is_inference() else version_of(x), torch.is_grad_enabled()
        if self._input is None:
            self._input, self._state = x, state
            outs: Sequence[Tensor] | None = _on_few_rows(self._patches, x) if few_rows.has_few_rows(x) else None
            if outs is None and (found := _projections(self._patches, x)):
                outs = project(x, found)
            self._outputs = dict(zip(self._patches, outs or (), strict=False))
        return self._outputs.pop(patch, None) if x is self._input and state == self._state else None


def take_projections(layers: Sequence[Any], x: Tensor) -> list[Projection] | None:
    """For a block that does the work of these layers without calling them, if it can. That counts as their calls."""
    patches = [patch for patch in map(_live_patch, layers) if patch is not None]
    found = _projections(patches, x) if len(patches) == len(layers) else None
    for patch in patches if found else ():
        patch.record.count()
    return found


def call_together(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """The outputs of layers that read one input."""
    patches = [patch for patch in map(_live_patch, layers) if patch is not None] if few_rows.has_few_rows(x) else []
    outs = _on_few_rows(patches, x) if len(patches) == len(layers) else None
    for patch in patches if outs else ():
        patch.record.count()
    return outs or [layer(x) for layer in layers]


def _on_few_rows(patches: Sequence[LoraPatch], x: Tensor) -> list[Tensor] | None:
    found = [_find_adapters(patch.module) for patch in patches]
    if any(unfit or len(adapters) > 1 for adapters, unfit in found):
        return None
    layers = []
    for patch, (adapters, _) in zip(patches, found, strict=True):
        base = patch.module._modules["base_layer"]
        if is_plain_linear(base):
            layers.append(few_rows.Layer(base._parameters["weight"], base._parameters["bias"], *sum(adapters, ())))
        elif adapters and hasattr(type(base), "frozen_weight"):  # packed, with a kernel of its own for few rows
            layers.append(few_rows.Layer(None, base(x), *adapters[0]))
        else:
            return None
    return few_rows.multiply(x, layers)


def _live_patch(layer: Any) -> LoraPatch | None:
    """The patch, if calling the layer would run it and nothing else."""
    patch = None if layer is None else running_patch(layer)
    return patch if isinstance(patch, LoraPatch) and not has_hooks(layer) else None


def _projections(patches: Sequence[LoraPatch], x: Tensor) -> list[Projection] | None:
    found = []
    for patch in patches:
        adapters, _ = _find_adapters(patch.module)
        each = _projection(patch.module._modules["base_layer"], adapters[0], x) if len(adapters) == 1 else None
        if each is None:
            return None
        found.append(each)
    return found if _fits(found[0], x) and can_group(found) else None


def _projection(base: Any, adapter: Adapter, x: Tensor) -> Projection | None:
    """None unless the base is frozen, and multiplying by its weight does all that calling it would."""
    bias = base._parameters.get("bias")
    if bias is not None and (bias.requires_grad or not is_plain_tensor(bias)):
        return None
    if not (adapter[0].is_contiguous() and adapter[1].is_contiguous()):
        return None
    weight = _frozen_weight(base, x)
    return None if weight is None else Projection(weight, bias, *adapter)


def _frozen_weight(base: Any, x: Tensor) -> FrozenWeight | None:
    if is_plain_linear(base):
        weight = base._parameters["weight"]
        return None if weight.requires_grad else dense_weight(weight)
    if torch.compiler.is_compiling() or has_hooks(base) or has_own_forward(base):
        return None
    if type(base) is nn.Linear:  # a block gives its weights only to PyTorch's products, so they may be on disk
        return dense_weight(base.weight) if isinstance(base.weight, DeferredTensor) else None
    return base.frozen_weight(x.shape[:-1].numel()) if hasattr(type(base), "frozen_weight") else None


def _fits(projection: Projection, x: Tensor) -> bool:
    """The kernels trust shapes. For an input that doesn't fit, the public ops give the error."""
    return x.is_floating_point() and x.shape[-1] == projection.lora_a.shape[1] and x.device == projection.lora_a.device


def _run(base: Any, adapters: Sequence[Adapter], x: Tensor) -> Tensor:
    first = _projection(base, adapters[0], x) if adapters else None
    if first is None or not (_fits(first, x) and can_group([first])):
        out = base(x)
    elif torch.compiler.is_compiling():
        out = lora_linear(x, first.weight.tensors[0], first.bias, *adapters[0][:3], dropout=first.dropout)
        adapters = adapters[1:]
    else:
        out, adapters = project(x, [first])[0], adapters[1:]
    for lora_a, lora_b, scale, dropout in adapters:
        out = add_lora(out, x, lora_a, lora_b, scale, dropout=dropout)
    return out


def _find_adapters(layer: Any) -> tuple[list[Adapter], str | None]:
    """The active adapters, or none and the reason why PEFT must run them."""
    if layer.merged:
        return [], "adapters are merged"
    if layer.disable_adapters:  # as in a reference pass
        return [], None
    children, found = layer._modules, []
    for name in layer.active_adapters:
        if name not in children["lora_A"]._modules:
            continue
        lora_a, lora_b = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
        dropout = children["lora_dropout"]._modules[name]
        if name in layer.lora_variant:
            return [], VARIANT
        if not (is_plain_linear(lora_a) and is_plain_linear(lora_b)) or has_hooks(dropout):
            return [], "the adapter is sharded or has hooks"
        if lora_a._parameters.get("bias") is not None or lora_b._parameters.get("bias") is not None:
            return [], "the adapter has a bias"
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        if type(dropout) not in (nn.Identity, nn.Dropout) or rate >= 1:
            return [], "the adapter's dropout is unusual"
        found.append((lora_a._parameters["weight"], lora_b._parameters["weight"], layer.scaling[name], rate))
    return found, None
