"""Runs a mixture's experts one at a time, so that only those with tokens are read."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from trainboost import PatchRecord
from trainboost_kit.compat.transformers import set_experts_name
from trainboost_kit.contracts.each_expert import run_gated
from trainboost_kit.contracts.expert_lora import accept_factors
from trainboost_kit.contracts.experts import find_experts, is_gated, is_packed
from trainboost_kit.contracts.head import Model
from trainboost_streaming.patches.weights import streamed_bytes

NAME = "trainboost_streamed_experts"


def patch_experts(model: Model, record: PatchRecord, adapters: PatchRecord) -> None:
    for name, experts in find_experts(model).items():
        for stored in streamed_bytes(experts):
            stored.is_routed = True
        record.patched.append(name)
        experts.register_forward_pre_hook(partial(_count_call, record))
        if is_packed(experts):  # they already run one at a time
            continue
        experts.config = copy.copy(experts.config)
        set_experts_name(experts.config, NAME if is_gated(experts) else "eager")
        if is_gated(experts):
            experts.dense_weight = partial(_dense_weight, experts)  # so that `is_packed` is true of them
            accept_factors(model, name, adapters)


def _count_call(record: PatchRecord, experts: Any, args: Any) -> None:
    record.calls += 1


def _weight(experts: Any, name: str, expert: int) -> Tensor:
    weight = getattr(experts, name)[expert]
    return weight.t() if experts.is_transposed else weight


def _dense_weight(experts: Any, name: str, expert: int, dtype: torch.dtype) -> Tensor:
    return _weight(experts, name, expert).to(dtype).clone()


def _forward(experts: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    def matmul(name: str, expert: int, x: Tensor) -> Tensor:
        return x @ _weight(experts, name, expert).t()

    return run_gated(experts, matmul, hidden_states, *routing, **named)


ExpertsInterface.register(NAME, _forward)
