"""RMS norms: plain, with Gemma's offset, with no weight, or with a gate."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops.gated_norm import gated_norm
from trainboost_fused_ops.ops.rms_norm import rms_norm, unchecked_rms_norm
from trainboost_kit.kernels.tensors import cast
from trainboost_kit.patching.patches import LeaveStock, Patch, is_plain_tensor
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in


class NormPatch(Patch):
    compiles = replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        is_candidate = "Norm" in type(module).__name__ and type(module) is not nn.LayerNorm
        return is_candidate and not GatedNormPatch.matches(module)

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self._eps_name, self._has_weight = _inspect_norm(module)
        # A norm with no weight may still work in groups, which a wide row shows.
        eps, width = getattr(module, self._eps_name), len(self.module.weight) if self._has_weight else 1 << 14
        with probing():
            weight = nn.Parameter(random_tensor(width) if self._has_weight else torch.ones(width))
            twin = stand_in(module, **{"weight": weight} if self._has_weight else {})
            # Rows so small that epsilon matters, and a mean that a layer norm would remove.
            x = (random_tensor(2, 3, width) + 1) * torch.tensor([[1e-3], [1], [100]])
            for self._offset in (0.0, 1.0):
                ours = partial(rms_norm, x, weight, eps, offset=self._offset)
                if agree(partial(twin, x), ours, [x, *twin.parameters()]):
                    break
            else:
                raise LeaveStock("it computes something other than an RMS norm")
            self._keeps_dtype = twin(x.bfloat16()).dtype == torch.bfloat16
            self._takes_weights_dtype = twin.bfloat16()(x).dtype == torch.bfloat16  # as T5's does

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        reason, norm = self.fallback_reason(*args, **kwargs), self.module
        if not reason:
            x = args[0]
            weight = norm.weight if self._has_weight else x.new_ones(x.shape[-1])
            reason = _weight_problem(weight, x)
        self.record.count(reason)
        if reason:
            return self.stock(*args, **kwargs)
        dtype = x.dtype if self._keeps_dtype else torch.promote_types(x.dtype, weight.dtype)
        dtype = weight.dtype if self._takes_weights_dtype and weight.itemsize == 2 else dtype
        return unchecked_rms_norm(x, weight, float(getattr(norm, self._eps_name)), self._offset, dtype)


class GatedNormPatch(Patch):
    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return "Norm" in type(module).__name__ and "gate" in inspect.signature(type(module).forward).parameters

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        self._eps_name, has_weight = _inspect_norm(module)
        if not has_weight:
            raise LeaveStock("it has no weight")
        width = len(self.module.weight)
        self._group = getattr(module, "group_size", None) or width // getattr(module, "n_groups", 1)
        with probing():
            twin = stand_in(module, weight=nn.Parameter(random_tensor(width)))
            x, gate = (random_tensor(2, 3, width) + 1) * torch.tensor([[1e-3], [1], [100]]), random_tensor(2, 3, width)
            for self._gates_first in (False, True):
                if agree(partial(twin, x, gate), partial(self._run, twin, x, gate), [x, gate, twin.weight]):
                    break
            else:
                raise LeaveStock("it computes something other than an RMS norm with a SiLU gate")
            self._keeps_dtype = twin(x.bfloat16(), gate).dtype == torch.bfloat16

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        if kwargs or len(args) != 2 or not all(map(is_plain_tensor, args)) or args[0].shape != args[1].shape:
            return "the call has arguments that the patch doesn't know"
        return _weight_problem(self.module.weight, args[0])

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        out = self._run(self.module, x, gate)
        return out if self._keeps_dtype else cast(out, torch.promote_types(x.dtype, self.module.weight.dtype))

    def _run(self, norm: Any, x: Tensor, gate: Tensor) -> Tensor:
        return gated_norm(x, gate, norm.weight, self._group, getattr(norm, self._eps_name), self._gates_first)


def _inspect_norm(norm: Any) -> tuple[str, bool]:
    """The name of its epsilon, and whether it has a weight."""
    tensors = [name for name, _ in (*norm.named_parameters(), *norm.named_buffers())]
    names = [name for name in ("variance_epsilon", "eps", "epsilon") if isinstance(vars(norm).get(name), float)]
    if not names or (tensors and (tensors != ["weight"] or norm.weight.ndim != 1)):
        raise LeaveStock("not an RMS norm with one weight and an epsilon")
    return names[0], bool(tensors)


def _weight_problem(weight: Tensor, x: Tensor) -> str | None:
    if not (is_plain_tensor(weight) and weight.shape == x.shape[-1:]):
        return "the weight is sharded, or doesn't span the last dimension"
    fits = weight.device == x.device and x.is_floating_point() and weight.is_floating_point()
    return None if fits else "the input and the weight aren't floats on one device"
