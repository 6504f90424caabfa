"""Our entry in transformers' experts interface. Routers, balancing losses and checkpoints stay stock."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from trainboost import PatchRecord
from trainboost_kit.compat.peft import stock_name
from trainboost_kit.compat.transformers import apply_gate, experts_name, is_expert_parallel, set_experts_name
from trainboost_kit.contracts.expert_lora import Factors, accept_factors, take_factors
from trainboost_kit.contracts.experts import UNGATED_WEIGHTS, WEIGHTS, find_experts, is_packed, routing_of
from trainboost_kit.contracts.graphs import after_each_replay
from trainboost_kit.contracts.head import Model
from trainboost_kit.kernels.tensors import is_in_backward
from trainboost_kit.patching.patches import LeaveStock, apply_patch, has_hooks, is_plain_tensor
from trainboost_kit.patching.probing import agree, probing, random_tensor, stand_in
from trainboost_kit.patching.threads import THREAD
from trainboost_moe.ops.dispatch import REPORTED
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import GEGLU, SWIGLU, Gate, squared_relu
from trainboost_moe.ops.passes import ExpertProjection
from trainboost_moe.ops.products import StreamedStack
from trainboost_moe.patches.batched import BatchedExperts

NAME = "trainboost_experts"

_STATE = "_trainboost_experts"
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass
class ExpertsState:
    gate: Gate | None
    sparse: bool
    record: PatchRecord
    stock_config: Any
    load: Tensor | None = None
    """The sum of each training call's `offsets`, on its device."""

    def count(self, offsets: Tensor) -> None:
        self.load = offsets.long() if self.load is None else self.load.to(offsets.device) + offsets


def patch_experts(model: Model, sparse: bool, record: PatchRecord, adapters: PatchRecord) -> None:
    apply_patch(model, BatchedExperts, record)
    record.patched = [*map(stock_name, record.patched)]
    record.left = {stock_name(name): reason for name, reason in record.left.items()}
    for name, experts in find_experts(model).items():
        path = stock_name(name)
        try:
            gate = _match(experts)
        except LeaveStock as reason:
            record.left[path] = str(reason)
            continue
        stock_config = vars(experts)[_STATE].stock_config if _STATE in vars(experts) else experts.config
        record.patched.append(path)
        vars(experts)[_STATE] = ExpertsState(gate, sparse, record, stock_config)
        # A config of its own, so that the model's stays stock for whatever shares or saves it.
        experts.config = copy.copy(stock_config)
        set_experts_name(experts.config, NAME)
        accept_factors(model, name, adapters, _fallback_reason)


def states_of(model: nn.Module) -> dict[str, ExpertsState]:
    return {stock_name(name): vars(each)[_STATE] for name, each in find_experts(model).items() if _STATE in vars(each)}


def _weight_names(experts: Any) -> tuple[str, str]:
    return WEIGHTS if experts.has_gate else UNGATED_WEIGHTS


def _match(experts: Any) -> Gate | None:
    """The experts' gate, or None if they have a squared ReLU instead. Raises `LeaveStock`."""
    if getattr(experts, "has_post_expert_norm", False):
        raise LeaveStock("its experts have a norm of their own")
    if any(getattr(experts, name).dtype not in _DTYPES for name in _weight_names(experts)):
        raise LeaveStock("its weights are quantised in another format")
    if not experts.has_gate:
        with probing():
            up = random_tensor(4, 9)
            if agree(partial(stand_in(experts.act_fn), up), partial(squared_relu, up), [up]):
                return None
        raise LeaveStock("its experts have neither a gate nor a squared ReLU")
    alpha, limit = (getattr(experts, name, getattr(experts, f"swiglu_{name}", None)) for name in ("alpha", "limit"))
    with probing():
        twin = stand_in(experts)  # the real activation may be a Hub kernel that runs only on a GPU
        vars(twin).update({key: stand_in(each) for key, each in vars(twin).items() if isinstance(each, nn.Module)})
        curves = [SWIGLU, GEGLU, *([Gate(float(alpha))] if alpha else [])]
        # Large values too, since small ones would hide a clamp.
        gate_up = (torch.randn(12, 64) * torch.logspace(-1, 3, 12)[:, None]).requires_grad_()
        for curve, bound, shift, interleaved in product(
            curves, (math.inf, limit or math.inf), (0.0, 1.0), (False, True)
        ):
            gate = curve._replace(limit=float(bound), shift=shift, interleaved=interleaved)
            if agree(partial(apply_gate, twin, gate_up), partial(gate.apply, gate_up), [gate_up]):
                return gate
    raise LeaveStock("its gate is none of SwiGLU, tanh GeGLU and their clamped forms")


def _fallback_reason(experts: Any) -> str | None:
    if is_packed(experts):
        return None
    if is_expert_parallel(experts) or not all(is_plain_tensor(getattr(experts, n)) for n in _weight_names(experts)):
        return "the weights are sharded"
    activation = experts._modules.get("act_fn")
    return "the activation has hooks" if activation is not None and has_hooks(activation) else None


def _forward(experts: Any, hidden_states: Tensor, *routing: Tensor, **named: Any) -> Tensor:
    state: ExpertsState = experts.__dict__[_STATE]
    reason = _fallback_reason(experts)
    state.record.count(reason)
    if reason:
        return _stock(experts, state, hidden_states, *routing, **named)
    factors = take_factors(experts, named)
    indices, weights = routing_of(*routing, **named)
    up, down = (_projection(experts, name, factors.get(name)) for name in _weight_names(experts))
    out, offsets = run_experts(hidden_states, indices, weights, up, down, state.gate, state.sparse)
    if torch.compiler.is_compiling():  # compiled code may change nothing outside a checkpointed layer
        return out
    state.record.backend = REPORTED.backend
    if not experts.training or is_in_backward():
        return out
    if THREAD.context is None or THREAD.context.bucket is None:
        state.count(offsets)
    else:  # a CUDA graph's own offsets include its padding
        numbers = torch.arange(len(offsets), device=indices.device)
        after_each_replay(lambda tokens: state.count((indices[:tokens, :, None] < numbers).sum((0, 1))))
    return out


def _projection(experts: Any, name: str, lora: Factors | None) -> ExpertProjection:
    weight = experts.weight_stack(name) if hasattr(experts, "weight_stack") else None
    if weight is None and is_packed(experts):
        count, *sides = getattr(experts, name).shape
        outputs, inputs = sides[::-1] if experts.is_transposed else sides
        weight = StreamedStack(partial(experts.dense_weight, name), (count, outputs, inputs))
    elif weight is None:
        weight = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    return ExpertProjection(weight, getattr(experts, f"{name}_bias") if experts.has_bias else None, *lora or ())


def _stock(experts: Any, state: ExpertsState, *args: Tensor, **kwargs: Tensor) -> Tensor:
    eager = type(experts).forward.__wrapped__
    return ALL_EXPERTS_FUNCTIONS.get_interface(experts_name(state.stock_config), eager)(experts, *args, **kwargs)


ExpertsInterface.register(NAME, _forward)
