"""Linear layers without an adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.linear import lean_linear
from trainboost_kit.kernels.ops import product_dtype, suits_onednn
from trainboost_kit.patching.patches import Patch, is_plain_tensor

_TYPICAL_ROWS = 256


class LinearPatch(Patch):
    """Trained layers, which would otherwise store the normed inputs and the gated product."""

    replaces = True

    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        return type(module) is nn.Linear and module.weight.requires_grad

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # With nothing to save, stock is the fast path and not a fallback. The compiler chooses what to save itself.
        if recompute.wanted() and self.module.weight.requires_grad and args and recompute.has_recipe(args[0]):
            return super().__call__(*args, **kwargs)
        return self.stock(*args, **kwargs)

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        return super().objection(*args, **kwargs) if is_plain_tensor(self.module.weight) else "the weight is sharded"

    def forward(self, x: Tensor) -> Tensor:
        return lean_linear(x, self.module.weight, self.module.bias)


class FrozenLinearPatch(LinearPatch):
    """Frozen float32 layers on a CPU, where torch's own choice of library may be the slower one."""

    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        if type(module) is not nn.Linear or module.weight.requires_grad:
            return False
        weight = module.weight
        is_dense_on_cpu = is_plain_tensor(weight) and weight.is_cpu
        if not is_dense_on_cpu or weight.ndim != 2:  # a pipeline's stage empties the other stages' weights
            return False
        return suits_onednn(weight.new_empty(_TYPICAL_ROWS, module.in_features), weight.t())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self.objection(*args, **kwargs) and self._is_faster(args[0]):
            self.record.count()
            return self.forward(args[0])
        return self.stock(*args, **kwargs)

    def _is_faster(self, x: Tensor) -> bool:
        fits = x.ndim > 1 and x.shape[-1] == self.module.in_features and product_dtype(x) == self.module.weight.dtype
        return fits and x.is_contiguous() and suits_onednn(x.flatten(0, -2), self.module.weight.t())
