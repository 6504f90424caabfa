"""Our entry in transformers' experts interface. Routers, balancing losses and checkpoints never see it."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from trainboost import PatchRecord
from trainboost.kit.experts import (
    WEIGHTS,
    Factors,
    PackedExperts,
    accept_factors,
    find_experts,
    is_gated,
    routing_of,
    take_factors,
)
from trainboost.kit.ops import is_in_backward, product_dtype
from trainboost.kit.patching import LeaveStock, is_plain_tensor
from trainboost.kit.probing import agree, probing
from trainboost.kit.structure import stock_name
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import GEGLU, SWIGLU, Gate
from trainboost_moe.ops.passes import Projection, product_kernel
from trainboost_moe.ops.products import PackedWeight

NAME = "trainboost_experts"

_STATE = "_trainboost_experts"
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass
class ExpertsState:
    gate: Gate
    sparse: bool
    record: PatchRecord
    stock_config: Any
    load: Tensor | None = None
    """The sum of each training call's `offsets`, on its device."""


def patch_experts(model: Any, sparse: bool, record: PatchRecord, adapters: PatchRecord) -> dict[str, ExpertsState]:
    states = {}
    record.left.clear()
    for name, experts in find_experts(model).items():
        place = stock_name(name)
        try:
            gate = _match(experts)
        except LeaveStock as reason:
            record.left[place] = str(reason)
            continue
        stock_config = vars(experts)[_STATE].stock_config if _STATE in vars(experts) else experts.config
        states[place] = vars(experts)[_STATE] = ExpertsState(gate, sparse, record, stock_config)
        # A config of its own, so that the model's stays stock for whatever shares or saves it.
        experts.config = copy.copy(stock_config)
        experts.config._experts_implementation_internal = NAME
        accept_factors(model, name, adapters, None if isinstance(experts, PackedExperts) else _objection)
    record.patched = list(states)
    return states


def _match(experts: Any) -> Gate:
    if not is_gated(experts):
        raise LeaveStock("its experts have no gate, or a norm of their own")
    if any(getattr(experts, name).dtype not in _DTYPES for name in WEIGHTS):
        raise LeaveStock("its weights are quantised in another format")
    alpha, limit = (getattr(experts, name, getattr(experts, f"swiglu_{name}", None)) for name in ("alpha", "limit"))
    with probing():
        curves = [SWIGLU, GEGLU, *([Gate(float(alpha))] if alpha else [])]
        # Large values too, since small ones would hide a clamp.
        both = (torch.randn(12, 64) * torch.logspace(-1, 3, 12)[:, None]).requires_grad_()
        for curve, bound, shift, interleaved in product(
            curves, (math.inf, limit or math.inf), (0.0, 1.0), (False, True)
        ):
            gate = curve._replace(limit=float(bound), shift=shift, interleaved=interleaved)
            if agree(partial(experts._apply_gate, both), partial(gate.apply, both), [both]):
                return gate
    raise LeaveStock("its gate is none of SwiGLU, tanh GeGLU and their clamped forms")


def _objection(experts: Any) -> str | None:
    if isinstance(experts, PackedExperts):
        return None
    if getattr(experts, "_is_expert_parallel", False) or not all(is_plain_tensor(getattr(experts, n)) for n in WEIGHTS):
        return "the weights are sharded"
    return None


def _forward(experts: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    state: ExpertsState = vars(experts)[_STATE]
    if torch.compiler.is_compiling():  # the compiler takes the stock code whole
        return _stock(experts, state, hidden_states, *routing, **named)
    if reason := _objection(experts):
        state.record.fallbacks[reason] += 1
        return _stock(experts, state, hidden_states, *routing, **named)
    state.record.calls += 1
    indices, weights = routing_of(*routing, **named)
    factors, dtype = take_factors(experts), product_dtype(hidden_states)
    up, down = (_projection(experts, name, factors.get(name), dtype) for name in WEIGHTS)
    out, offsets = run_experts(hidden_states, indices, weights, up, down, state.gate, state.sparse)
    backend = product_kernel(up.weight, state.sparse).last_backend
    state.record.backend = "stk" if state.sparse and backend == "triton" else backend
    if experts.training and not is_in_backward():
        state.load = offsets.long() if state.load is None else state.load.to(offsets.device) + offsets
    return out


def _projection(experts: Any, name: str, factors: Factors | None, dtype: torch.dtype) -> Projection:
    weight = getattr(experts, name)
    if isinstance(experts, PackedExperts):
        count, *sides = weight.shape
        outputs, inputs = sides[::-1] if getattr(experts, "is_transposed", False) else sides
        weight = PackedWeight(partial(experts.dense_weight, name, dtype=dtype), (count, outputs, inputs))
    elif experts.is_transposed:
        weight = weight.mT
    return Projection(weight, getattr(experts, f"{name}_bias") if experts.has_bias else None, *factors or ())


def _stock(experts: Any, state: ExpertsState, *args: Tensor, **kwargs: Tensor) -> Tensor:
    eager = type(experts).forward.__wrapped__
    return ALL_EXPERTS_FUNCTIONS.get_interface(state.stock_config._experts_implementation, eager)(
        experts, *args, **kwargs
    )


ExpertsInterface.register(NAME, _forward)
