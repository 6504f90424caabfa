"""PEFT's LoRA layers, over any base layer. Adapters can be switched at any time, so each call looks them up again.

That happens seven times a layer, so this file reads a module's dictionaries: `nn.Module.__getattr__` is slow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops import few_rows
from trainboost_fused_ops.ops.lora import add_lora
from trainboost_fused_ops.ops.projections import Projection, can_group, project
from trainboost_fused_ops.ops.version import version
from trainboost_kit.compat.peft import force_adapter
from trainboost_kit.compat.side_effects import with_side_effects
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.contracts.deferred import DeferredTensor
from trainboost_kit.contracts.frozen import DenseWeight, WeightFormat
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

VARIANT = "the adapter is a LoRA variant, such as DoRA"


class Adapter(NamedTuple):
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    dropout: float


class LoraPatch(Patch):
    compiles = replaces = True
    shared_input: "SharedInput | None" = None
    """Set while the attention layer that owns this projection runs."""
    shared_index = 0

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
        adapters, problem = _find_adapters(self.module)
        self.record.count(problem or reason)
        if problem or reason:
            return self.stock(*args, **kwargs)
        return _run(self.module._modules["base_layer"], adapters, args[0])


class SharedInput:
    """Query, key and value projections. The first that is called computes them all, and the others take their result.

    A projection that turns out to have another input computes its own.
    """

    def __init__(self, layers: Sequence[Any]) -> None:
        patches = _running_patches(layers)
        self._patches = patches if len(patches) > 1 else []
        self._input: Tensor | None = None
        self._state: tuple[object, bool] | None = None
        self._outputs: list[Tensor | None] = []

    def attach(self) -> None:
        with_side_effects(_share, self._patches, self)

    def detach(self) -> None:
        with_side_effects(_share, self._patches, None)

    def take(self, patch: LoraPatch, x: Tensor) -> Tensor | None:
        state = version(x), torch.is_grad_enabled()
        if self._input is None:
            self._input, self._state = x, state
            outs: Sequence[Tensor] | None = _on_few_rows(self._patches, x) if few_rows.has_few_rows(x) else None
            if outs is None and (found := _projections(self._patches, x)):
                outs = project(x, found)
            self._outputs = list(outs or ())
        if not (self._outputs and x is self._input and state == self._state):
            return None
        out, self._outputs[patch.shared_index] = self._outputs[patch.shared_index], None
        return out


def _share(patches: Sequence[LoraPatch], shared_input: SharedInput | None) -> None:
    for index, patch in enumerate(patches):
        patch.shared_input, patch.shared_index = shared_input, index


def take_projections(layers: Sequence[Any], x: Tensor) -> list[Projection] | None:
    """For a block that does the work of these layers without calling them, if it can. That counts as their calls."""
    patches = _running_patches(layers)
    found = _projections(patches, x) if len(patches) == len(layers) else None
    for patch in patches if found else ():
        patch.record.count()
    return found


def call_together(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """The outputs of layers that read one input."""
    patches = _running_patches(layers) if few_rows.has_few_rows(x) else []
    outs = _on_few_rows(patches, x) if len(patches) == len(layers) else None
    for patch in patches if outs else ():
        patch.record.count()
    return outs or [layer(x) for layer in layers]


def _on_few_rows(patches: Sequence[LoraPatch], x: Tensor) -> list[Tensor] | None:
    found = [_find_adapters(patch.module) for patch in patches]
    if any(problem or len(adapters) > 1 for adapters, problem in found):
        return None
    layers = []
    for patch, (adapters, _) in zip(patches, found, strict=True):
        base = patch.module._modules["base_layer"]
        if is_plain_linear(base):
            layers.append(few_rows.Layer(base._parameters["weight"], base._parameters["bias"], *sum(adapters, ())))
        elif adapters and hasattr(type(base), "weight_format"):  # packed, with a kernel of its own for few rows
            layers.append(few_rows.Layer(None, base(x), *adapters[0]))
        else:
            return None
    return few_rows.multiply(x, layers)


def _running_patches(layers: Sequence[Any]) -> list[LoraPatch]:
    """The patch of each layer whose call would run that patch and nothing else."""
    patches = [running_patch(layer) for layer in layers if layer is not None and not has_hooks(layer)]
    return [patch for patch in patches if isinstance(patch, LoraPatch)]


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
    if not (adapter.lora_a.is_contiguous() and adapter.lora_b.is_contiguous()):
        return None
    weight = _frozen_weight(base, x)
    return None if weight is None else Projection(weight, bias, *adapter)


def _frozen_weight(base: Any, x: Tensor) -> WeightFormat | None:
    if is_plain_linear(base):
        weight = base._parameters["weight"]
        return None if weight.requires_grad else DenseWeight(weight)
    if has_hooks(base) or has_own_forward(base):
        return None
    if type(base) is nn.Linear:  # a block gives its weights only to PyTorch's products, so they may be on disk
        is_streamed = not torch.compiler.is_compiling() and isinstance(base.weight, DeferredTensor)
        return DenseWeight(base.weight) if is_streamed else None
    return base.weight_format(x.shape[:-1].numel()) if hasattr(type(base), "weight_format") else None


def _fits(projection: Projection, x: Tensor) -> bool:
    """The kernels trust shapes. For an input that doesn't fit, the base layer or `add_lora` raises the error."""
    return x.is_floating_point() and x.shape[-1] == projection.lora_a.shape[1] and x.device == projection.lora_a.device


def _run(base: Any, adapters: Sequence[Adapter], x: Tensor) -> Tensor:
    first = _projection(base, adapters[0], x) if adapters else None
    if first is None or not (_fits(first, x) and can_group([first])):
        out = base(x)
    else:
        out, adapters = project(x, [first])[0], adapters[1:]
    for lora_a, lora_b, scale, dropout in adapters:
        out = add_lora(out, x, lora_a, lora_b, scale, dropout=dropout)
    return out


def _find_adapters(layer: Any) -> tuple[list[Adapter], str | None]:
    """The active adapters, or none and the reason why PEFT must run them."""
    if layer.merged:
        return [], "adapters are merged"
    if is_in_functorch():  # it hides whether the base weight trains
        return [], "a torch.func transform is running"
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
            return [], "the adapter's dropout is not nn.Dropout with p < 1"
        found.append(Adapter(lora_a._parameters["weight"], lora_b._parameters["weight"], layer.scaling[name], rate))
    return found, None
