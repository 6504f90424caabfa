"""Gated MLPs. One with LoRA on three frozen projections runs as one block.

Otherwise the projections are called as they are, so they may be adapted, quantised or sharded.
"""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops import native
from trainboost_fused_ops.ops.few_rows import has_few_rows
from trainboost_fused_ops.ops.gated import GELU, RELU, SILU, Curve, activate
from trainboost_fused_ops.ops.lora_mlp import lora_mlp
from trainboost_fused_ops.patches.lora import call_together, take_projections
from trainboost_kit.kernels import backends
from trainboost_kit.kernels.devices import describe
from trainboost_kit.patching.patches import LeaveStock, Patch, has_hooks, installed_patch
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


class MlpPatch(Patch):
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

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        if any(
            _is_wrapped(child) or self.module._modules.get(name) is not child for name, child in self._others.items()
        ):
            return "the activation has hooks, or was wrapped or replaced"
        return super().fallback_reason(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        inner, outer = self._scales
        is_linear = inner == 1 or self.module._modules[self._layout[-1]].bias is None
        if len(self._layout) == 3 and is_linear and not has_few_rows(x) and _has_block_kernels(x.device, x.dtype):
            found = take_projections([self.module._modules[name] for name in self._layout], x)
            if found is not None:
                return _times(lora_mlp(x, found[0], found[1], found[2], self._curve), inner * outer)
        return self._run(self.module, x)

    def _run(self, mlp: Any, x: Tensor) -> Tensor:
        *inputs, down = [mlp._modules[name] for name in self._layout]
        outs = call_together(inputs, x) if len(inputs) == 2 else [inputs[0](x)]
        gate, up = outs * 2 if self._layout == _UNGATED else outs if len(outs) == 2 else outs[0].chunk(2, dim=-1)
        return _times(down(_times(activate(gate, up, *self._curve), self._scales[0])), self._scales[1])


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
