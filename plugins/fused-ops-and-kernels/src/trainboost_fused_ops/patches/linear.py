"""Linear layers in full fine-tuning, which would otherwise store the normed inputs and the gated product."""

from typing import Any

from torch import Tensor, nn

from trainboost.kit.patching import Patch, is_plain_tensor
from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.linear import lean_linear


class LinearPatch(Patch):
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
