"""Element-wise layers that torch runs slowly on a CPU. Any call that they don't serve runs stock, and isn't counted."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, NewGELUActivation

from trainboost_fused_ops import native
from trainboost_fused_ops.ops.dropout import draw_mask
from trainboost_fused_ops.ops.gated import geglu
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.kernels.backends import runs_native
from trainboost_kit.patching.patches import Patch


class _ElementwisePatch(Patch):
    replaces = True

    def serves(self, x: Tensor) -> bool:
        is_plain = type(x) is Tensor and x.ndim > 0 and x.numel() > 0 and x.is_contiguous()
        return is_plain and runs_native(native.LIBRARY, x.device, {x.dtype})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or is_in_functorch()
        if is_traced or self.fallback_reason(*args, **kwargs) or not self.serves(args[0]):
            return self.stock(*args, **kwargs)
        self.record.count()
        return self.forward(args[0])


class DropoutPatch(_ElementwisePatch):
    """The same mask and values as stock's, whose generator gives one number at a time."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return type(module) is nn.Dropout and module.p > 0

    def serves(self, x: Tensor) -> bool:
        return self.module.training and 0 < self.module.p < 1 and not self.module.inplace and super().serves(x)

    def forward(self, x: Tensor) -> Tensor:
        keep: Any = draw_mask(x, self.module.p, x.dtype)
        return x * keep.view(torch.uint8).view(x.shape).to(x.dtype).div_(1 - self.module.p)  # bytes convert faster


class GeluPatch(_ElementwisePatch):
    """The tanh form, outside a gated MLP."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return type(module) in (NewGELUActivation, GELUTanh)

    def forward(self, x: Tensor) -> Tensor:
        return geglu(x, x.new_ones(x.shape[-1]).expand_as(x))
