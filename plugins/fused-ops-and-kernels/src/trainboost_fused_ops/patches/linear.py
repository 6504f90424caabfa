"""Linear layers without an adapter."""

from typing import Any

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops import few_rows, recompute
from trainboost_fused_ops.ops.linear import lean_linear
from trainboost_kit.kernels.tensors import product_dtype, suits_onednn
from trainboost_kit.patching.patches import Patch, is_plain_tensor


class LinearPatch(Patch):
    """Trained layers, which would otherwise store the normed inputs and the gated product.

    On a CPU it also serves the calls for which oneDNN is faster than torch's BLAS.
    """

    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return type(module) is nn.Linear and module.weight.requires_grad

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Where ours wouldn't help, running stock isn't counted as a fallback. The compiler makes its own choices.
        if torch.compiler.is_compiling() or kwargs or len(args) != 1:
            return self.stock(*args, **kwargs)
        x, weight = args[0], self.module._parameters.get("weight")
        if few_rows.has_few_rows(x) and is_plain_tensor(weight) and product_dtype(x) == product_dtype(weight):
            if outs := few_rows.multiply(x, [few_rows.Layer(weight, self.module.bias)]):
                self.record.count()
                return outs[0]
        elif self._would_help(x, weight):
            return super().__call__(x)
        return self.stock(x)

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        return (
            super().fallback_reason(*args, **kwargs) if is_plain_tensor(self.module.weight) else "the weight is sharded"
        )

    def forward(self, x: Tensor) -> Tensor:
        return lean_linear(x, self.module.weight, self.module.bias)

    def _would_help(self, x: Tensor, weight: Any) -> bool:
        if recompute.is_enabled() and self.module.weight.requires_grad:
            return recompute.find_recipe(x) is not None
        if not (is_plain_tensor(x) and is_plain_tensor(weight) and x.is_cpu and x.ndim > 1 and weight.ndim == 2):
            return False
        fits = x.shape[-1] == weight.shape[1] and product_dtype(x) == weight.dtype
        return fits and x.is_contiguous() and suits_onednn(x.flatten(0, -2), weight.t())


class FrozenLinearPatch(LinearPatch):
    """Frozen layers on a CPU."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return _is_dense_on_cpu(module) and not module.get_parameter("weight").requires_grad


class GenerationHeadPatch(LinearPatch):
    """The LM head on a CPU, with no gradient. The head's own patch serves training."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return _is_dense_on_cpu(module)

    def _would_help(self, x: Tensor, weight: Any) -> bool:
        return not torch.is_grad_enabled() and super()._would_help(x, weight)


def _is_dense_on_cpu(module: nn.Module) -> bool:
    if type(module) is not nn.Linear:
        return False
    weight = module._parameters.get("weight")  # a pipeline's stage empties the other stages' weights
    return weight is not None and is_plain_tensor(weight) and weight.is_cpu and weight.ndim == 2
