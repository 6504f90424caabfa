"""RMS norms, with or without Gemma's offset."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_fused_ops.ops.rms_norm import rms_norm
from trainboost_kit.patching.patches import LeaveStock, Patch, is_plain_tensor
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in


class NormPatch(Patch):
    compiles = replaces = True

    @classmethod
    def concerns(cls, module: nn.Module) -> bool:
        return "Norm" in type(module).__name__

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
        names = [name for name in ("variance_epsilon", "eps", "epsilon") if isinstance(vars(module).get(name), float)]
        if tensors != ["weight"] or self.module.weight.ndim != 1 or not names:
            raise LeaveStock("not an RMS norm with one weight and an epsilon")
        self._eps_name = names[0]
        eps, width = getattr(module, self._eps_name), len(self.module.weight)
        with probing():
            twin = stand_in(module, weight=nn.Parameter(random_tensor(width)))
            # Rows so small that epsilon matters, and a mean that a layer norm would remove.
            x = (random_tensor(2, 3, width) + 1) * torch.tensor([[1e-3], [1], [100]])
            for self._offset in (0.0, 1.0):
                ours = partial(rms_norm, x, twin.weight, eps, offset=self._offset)
                if agree(partial(twin, x), ours, [x, twin.weight]):
                    break
            else:
                raise LeaveStock("it computes something other than an RMS norm")
            self._keeps_dtype = twin(x.bfloat16()).dtype == torch.bfloat16

    def objection(self, *args: Any, **kwargs: Any) -> str | None:
        if reason := super().objection(*args, **kwargs):
            return reason
        weight = self.module.weight
        if not is_plain_tensor(weight) or weight.shape != args[0].shape[-1:]:
            return "the weight is sharded, or doesn't span the last dimension"
        return None

    def forward(self, x: Tensor) -> Tensor:
        eps, dtype = getattr(self.module, self._eps_name), x.dtype if self._keeps_dtype else None
        return rms_norm(x, self.module.weight, eps, offset=self._offset, dtype=dtype)
