"""Experts outside transformers' interface, as in Llama 4: each gets every token, times a weight that is mostly zero.

A row of zeros gives zeros, and gets no gradient, so only the others are computed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainboost import PatchRecord
from trainboost_kit.contracts.experts import WEIGHTS
from trainboost_kit.patching.patches import LeaveStock, Patch, has_hooks, is_plain_tensor
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in
from trainboost_moe.ops.dispatch import REPORTED
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import SWIGLU
from trainboost_moe.ops.passes import ExpertProjection


class BatchedExperts(Patch):
    replaces = True

    @classmethod
    def matches(cls, module: nn.Module) -> bool:
        return module._parameters.keys() == {*WEIGHTS} and "is_transposed" not in vars(module)

    def __init__(self, module: nn.Module, record: PatchRecord) -> None:
        super().__init__(module, record)
        with probing():
            weights = {
                name: nn.Parameter(random_tensor(2, *sides))
                for name, sides in zip(WEIGHTS, ((4, 6), (3, 4)), strict=True)
            }
            twin, x = stand_in(module, **weights), random_tensor(6, 4) * torch.tensor([1, 0, 30, 0, 1, 1])[:, None]
            twin.hidden_size = 4
            if not agree(partial(twin, x), partial(_run, twin, x), [x, *weights.values()]):
                raise LeaveStock("its experts don't compute SwiGLU on one batch each")

    def fallback_reason(self, *args: Any, **kwargs: Any) -> str | None:
        if not all(is_plain_tensor(getattr(self.module, name)) for name in WEIGHTS):
            return "the weights are sharded or streamed"
        if any(map(has_hooks, self.module.children())):
            return "the activation has hooks"
        return super().fallback_reason(*args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        out = _run(self.module, x)
        self.record.backend = REPORTED.backend
        return out


def _run(experts: Any, x: Tensor) -> Tensor:
    up, down = (ExpertProjection(getattr(experts, name).mT) for name in WEIGHTS)
    rows = x.detach().any(1).nonzero()
    choices = rows // (len(x) // up.weight.shape[0])
    out, _ = run_experts(x[rows[:, 0]], choices, x.new_ones(rows.shape), up, down, SWIGLU)
    return x.new_zeros(x.shape).index_copy_(0, rows[:, 0], out)
