"""Linear layers without an adapter."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost_fused_ops.ops import recompute
from trainboost_fused_ops.ops.linear import lean_linears
from trainboost_fused_ops.patches.together import ProjectionPatch, Run
from trainboost_kit.compat.torch import is_in_functorch
from trainboost_kit.kernels import few_rows
from trainboost_kit.kernels.tensors import is_emulated, product_dtype, suits_onednn
from trainboost_kit.kernels.upcast import Upcast, stored
from trainboost_kit.patching.patches import is_plain_tensor


class LinearPatch(ProjectionPatch):
    """Trained layers, which would otherwise store the normed inputs and the gated product.

    On a CPU it also serves the calls that torch would emulate, and those for which oneDNN is faster than its BLAS.
    """

    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return type(module) is nn.Linear and module.weight.requires_grad

    def plan_run(self, layers: Sequence[Any]) -> Run | None:
        weights = [stored(layer._parameters.get("weight")) for layer in layers]
        if torch.compiler.is_compiling() or not all(map(is_plain_tensor, weights)):
            return None
        is_alike = len({(each.dtype, each.device, each.requires_grad) for each in weights}) == 1
        return partial(self._run, layers) if is_alike else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Where ours wouldn't help, running stock isn't counted as a fallback. The compiler makes its own choices.
        if torch.compiler.is_compiling() or self.fallback_reason(*args, **kwargs):
            return self.stock(*args, **kwargs)
        x = args[0]
        if not is_plain_tensor(weight := stored(self.module.weight)):
            if recompute.is_enabled() and weight.requires_grad and recompute.find_recipe(x):
                self.record.count("the weight is sharded")
            return self.stock(x)
        if (out := self.shared_output(x)) is None:
            if not (outs := self._run([self.module], x)):
                return self.stock(x)
            out = outs[0]
        self.record.count()
        return out

    def _run(self, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor] | None:
        """Each layer's output, or None if stock is as good. Their weights are plain and alike."""
        weights, biases = tuple([layer.weight for layer in layers]), tuple([layer.bias for layer in layers])
        if few_rows.has_few_rows(x) and product_dtype(x) == product_dtype(weights[0]):
            return few_rows.multiply(x, list(map(few_rows.Layer, map(stored, weights), biases)))
        if Upcast in map(type, weights):
            return None
        if self._would_help(x, weights[0]):
            return lean_linears(x, weights, biases)
        if len(layers) == 1 or not x.is_floating_point() or (dtype := product_dtype(x)) == x.dtype:
            return None
        x = x.to(dtype)  # autocast would make, and save, a copy for each layer
        return [nn.functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    def _would_help(self, x: Tensor, weight: Tensor) -> bool:
        is_saved = recompute.is_enabled() and weight.requires_grad
        if is_saved and recompute.find_recipe(x) is not None:
            return True
        if not (x.is_cpu and x.is_floating_point() and x.ndim > 1 and weight.ndim == 2):
            return False
        if x.shape[-1] != weight.shape[1] or (dtype := product_dtype(x)) != product_dtype(weight):
            return False
        if is_emulated(dtype, weight.device):
            is_float16_inference = dtype == torch.float16 and not torch.is_grad_enabled()
            return not (is_in_functorch() or is_float16_inference)  # the gates read those weights without widening
        return not is_saved and dtype == x.dtype and x.is_contiguous() and suits_onednn(x.flatten(0, -2), weight.t())


class FrozenLinearPatch(LinearPatch):
    """Frozen layers on a CPU."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return _is_dense_on_cpu(module) and not module.get_parameter("weight").requires_grad


class GenerationHeadPatch(LinearPatch):
    """The LM head on a CPU, for a caller that needs the logits. The head's own patch serves a loss."""

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return _is_dense_on_cpu(module)

    def _would_help(self, x: Tensor, weight: Tensor) -> bool:
        is_wanted = not torch.is_grad_enabled() or is_emulated(product_dtype(weight), weight.device)
        return is_wanted and super()._would_help(x, weight)


def _is_dense_on_cpu(module: nn.Module) -> bool:
    if type(module) is not nn.Linear:
        return False
    weight = stored(module._parameters.get("weight"))  # a pipeline's stage empties the other stages' weights
    return weight is not None and is_plain_tensor(weight) and weight.is_cpu and weight.ndim == 2
