"""Gated MLPs. One with LoRA on three frozen projections runs as one block.

Otherwise the projections are called as they are, so they may be adapted, quantised or sharded.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops import native
from trainboost_fused_ops.ops.few_rows import has_few_rows
from trainboost_fused_ops.ops.gated import GELU, SILU, activate
from trainboost_fused_ops.ops.lora_mlp import lora_mlp
from trainboost_fused_ops.patches.lora import call_together, take_projections
from trainboost_kit.kernels import backends
from trainboost_kit.patching.patches import LeaveStock, Patch, has_hooks, installed_patch
from trainboost_kit.patching.probing import agree, probing, random_linear, random_tensor, stand_in

# Gate, up and down; or gate and up in one projection, then down.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)


class MlpPatch(Patch):
    compiles = replaces = True

    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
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
            inputs = {name: random_linear(4, inner * (4 - len(layout))) for name in layout[:-1]}
            twin = stand_in(module, **inputs, **{layout[-1]: random_linear(inner, 4)})
            # Large rows find a clamp.
            x = random_tensor(2, 3, 4) * torch.tensor([[0.3], [1], [30]])
            for self._curve in (SILU, GELU):
                if agree(partial(twin, x), partial(self._run, twin, x), [x]):
                    break
            else:
                raise LeaveStock("it computes something other than SwiGLU or tanh GeGLU")

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        if any(
            _is_wrapped(child) or self.module._modules.get(name) is not child for name, child in self._others.items()
        ):
            return "the activation has hooks, or was wrapped or replaced"
        return super().objection(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        if len(self._layout) == 3 and not has_few_rows(x) and _has_block_kernels(x.device, x.dtype):
            found = take_projections([self.module._modules[name] for name in self._layout], x)
            if found is not None:
                return lora_mlp(x, found[0], found[1], found[2], self._curve)
        return self._run(self.module, x)

    def _run(self, mlp: Any, x: Tensor) -> Tensor:
        *inputs, down = [mlp._modules[name] for name in self._layout]
        gate, up = call_together(inputs, x) if len(inputs) == 2 else inputs[0](x).chunk(2, dim=-1)
        return down(activate(gate, up, *self._curve))


@torch.compiler.assume_constant_result
def _has_block_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """The block's references are slower than separate projections."""
    if backends.runs_triton(device):
        return backends.has_triton_tensor_cores(device)
    return backends.runs_native(native.LIBRARY, device, {dtype})


def _is_wrapped(activation: nn.Module) -> bool:
    """Whether skipping its call would skip more than the activation."""
    patch = installed_patch(activation)
    return has_hooks(activation) or (patch is not None and not patch.replaces)


def _layout(module: nn.Module) -> tuple[str, ...] | None:
    return next((layout for layout in _LAYOUTS if all(name in module._modules for name in layout)), None)
