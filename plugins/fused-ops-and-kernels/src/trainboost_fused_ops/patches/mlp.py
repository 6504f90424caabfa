"""Gated MLPs. One with LoRA on three frozen projections runs as one block.

Otherwise the projections are called as they are, so they may be adapted, quantised or sharded.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops import native
from trainboost_fused_ops.ops.gated import GELU, RELU, SILU, Curve, activate
from trainboost_fused_ops.ops.lora_mlp import lora_mlp
from trainboost_fused_ops.patches.layer_plan import GroupPlan, plan_layers
from trainboost_fused_ops.patches.lora import LoraPatch
from trainboost_fused_ops.patches.together import Together, plan_together, projection_patches
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.kernels import backends
from trainboost_kit.kernels.devices import describe
from trainboost_kit.kernels.few_rows import has_few_rows
from trainboost_kit.patching.patches import LeaveStock, Patch, has_hooks, installed_patch
from trainboost_kit.patching.plans import PlannedPatch
from trainboost_kit.patching.probing import agree, probing, random_linear, random_tensor, stand_in

# The projections' names: gate, up and down; a combined gate_up, and down; or, with no gate, up and down.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("up_proj", "down_proj"),
)
_UNGATED = _LAYOUTS[-1]


class _MlpPlan(NamedTuple):
    fallback_reason: str | None = None
    gate_up: Together | None = None
    block: GroupPlan | None = None
    patches: tuple[Patch, ...] = ()
    """Those of the block's layers."""


class MlpPatch(PlannedPatch[_MlpPlan]):
    compiles = replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return "MLP" in type(module).__name__ or _layout(module) is not None

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        layout = _layout(module)
        if layout is None:
            raise LeaveStock("not a gated MLP")
        self._layout = layout
        self._others = {name: child for name, child in module.named_children() if name not in layout}
        extra_weights = [*module.parameters(recurse=False), *nn.ModuleDict(self._others).parameters()]
        if extra_weights or len(self._others) > 1:
            raise LeaveStock("it has more parts than projections and an activation")
        with probing():
            inner = getattr(module, layout[-1]).in_features
            inputs = {
                name: random_linear(4, inner * (1 if layout == _UNGATED else 4 - len(layout))) for name in layout[:-1]
            }
            twin = stand_in(module, **inputs, **{layout[-1]: random_linear(inner, 4)})
            # The large values would expose a clamp.
            x = random_tensor(2, 3, 4) * torch.tensor([[0.3], [1], [30]])
            for self._curve, self._scales in _candidates(module, layout):
                if agree(partial(twin, x), partial(self._run, twin, x), [x]):
                    break
            else:
                raise LeaveStock("it computes something other than SwiGLU, tanh GeGLU or a squared ReLU")

    def make_plan(self, module: Any) -> _MlpPlan:
        children = module._modules
        if any(_is_wrapped(child) or children.get(name) is not child for name, child in self._others.items()):
            return _MlpPlan("the activation has hooks, or was wrapped or replaced")
        if len(self._layout) < 3:
            return _MlpPlan()
        layers = [children[name] for name in self._layout]
        patches, is_linear = projection_patches(layers), self._scales[0] == 1 or layers[-1].bias is None
        is_adapted = bool(patches) and isinstance(patches[0], LoraPatch)
        block = plan_layers(layers).group if is_adapted and is_linear else None
        return _MlpPlan(None, plan_together(layers[:2]), block, patches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reason, gate_up, block, patches = self.plan()
        reason = reason or self.fallback_reason(*args, **kwargs)
        self.record.count(reason)
        if reason:
            return self.stock(*args, **kwargs)
        x = args[0]
        if gate_up is None or is_in_functorch():
            return self._run(self.module, x)
        has_kernels = _has_block_kernels(x.device, x.dtype)
        if block is not None and has_kernels and not has_few_rows(x) and (arguments := block.arguments(x)) is not None:
            _count(patches)
            return _times(lora_mlp(x, *arguments, self._curve), self._scales[0] * self._scales[1])
        if outs := gate_up.run(x):
            _count(gate_up.patches)
        return self._run(self.module, x, outs)

    def _run(self, mlp: Any, x: Tensor, outs: Sequence[Tensor] | None = None) -> Tensor:
        """`outs` are those of the gate and up projections, if they have run."""
        *inputs, down = [mlp._modules[name] for name in self._layout]
        outs = list(outs or [layer(x) for layer in inputs])
        gate, up = outs * 2 if self._layout == _UNGATED else outs if len(outs) == 2 else outs[0].chunk(2, dim=-1)
        return _times(down(_times(activate(gate, up, *self._curve), self._scales[0])), self._scales[1])


def _count(patches: Sequence[Patch]) -> None:
    """A block's work counts as the calls of its layers."""
    for patch in patches:
        patch.record.count()


def _times(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _candidates(mlp: nn.Module, layout: tuple[str, ...]) -> Iterator[tuple[Curve, tuple[float, float]]]:
    """Each curve, with the factors before and after the last projection. Falcon-H1 scales its gate and its output."""
    if layout == _UNGATED:
        yield RELU, (1, 1)  # relu(x) x
        return
    numbers = [value for name, value in vars(mlp).items() if name.endswith("multiplier") and isinstance(value, float)]
    for (linear, cubic), (gate, output) in product((SILU, GELU), [(1.0, 1.0), *permutations(numbers, 2)]):
        yield (linear * gate, cubic * gate**3), (gate, output)


@torch.compiler.assume_constant_result
def _has_block_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the fused block has kernels here. Its references are slower than separate projections."""
    if backends.runs_triton(device):
        return not describe(device).is_before_ampere
    return backends.runs_native(native.LIBRARY, device, {dtype})


def _is_wrapped(activation: nn.Module) -> bool:
    """Whether skipping its call would skip more than the activation."""
    patch = installed_patch(activation)
    return has_hooks(activation) or (patch is not None and not patch.replaces)


def _layout(module: nn.Module) -> tuple[str, ...] | None:
    return next((layout for layout in _LAYOUTS if all(name in module._modules for name in layout)), None)
