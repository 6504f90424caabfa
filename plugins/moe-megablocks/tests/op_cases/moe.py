"""The experts op beside its eager equivalent, for the tests and for scripts/gpu-check."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from trainboost_kit.testing.cases import Case, Maker
from trainboost_moe.ops.experts import run_experts
from trainboost_moe.ops.gate import SWIGLU, Gate
from trainboost_moe.ops.passes import ExpertProjection

_CLAMPED = Gate(1.702, 0.0, 7.0, 1.0, interleaved=True)  # gpt-oss's
# A shape is tokens, experts, choices, width, and an expert's inner width.
_AWKWARD = [(19, 5, 3, 70, 37), (90, 2, 1, 24, 72), (1, 3, 2, 7, 5)]


def _ours(gate: Gate, sparse: bool, x: Tensor, indices: Tensor, weights: Tensor, *parts: Any) -> Tensor:
    return run_experts(x, indices, weights, ExpertProjection(*parts[:4]), ExpertProjection(*parts[4:]), gate, sparse)[0]


def _eager(gate: Gate, x: Tensor, indices: Tensor, weights: Tensor, *parts: Any) -> Tensor:
    def layers(weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor) -> Any:
        merged = weight if a is None else torch.baddbmm(weight, b, a)
        return zip(merged.unbind(), [None] * len(weight) if bias is None else bias.unbind(), strict=True)

    out = torch.zeros_like(x)
    for expert, (up, down) in enumerate(zip(layers(*parts[:4]), layers(*parts[4:]), strict=True)):
        token, choice = torch.where(indices == expert)
        out = out.index_add(0, token, linear(gate.apply(linear(x[token], *up)), *down) * weights[token, choice, None])
    return out


def _inputs(
    make: Maker, tokens: int, experts: int, top_k: int, width: int, inner: int, *, rank: int, like_gpt_oss: bool
) -> list[Any]:
    def projection(outputs: int, inputs: int) -> list[Any]:
        sides = (inputs, outputs) if like_gpt_oss else (outputs, inputs)
        weight = make(experts, *sides, scale=inputs**-0.5, grad=False)
        weight = (weight.mT if like_gpt_oss else weight).requires_grad_(not rank)
        factors = (make(experts, rank, inputs, scale=inputs**-0.5), make(experts, outputs, rank, scale=0.2))
        return [weight, make(experts, outputs) if like_gpt_oss else None, *(factors if rank else (None, None))]

    indices = torch.randint(1 << 20, (tokens, experts), device=make.device).topk(top_k).indices
    return [make(tokens, width), indices, make(tokens, top_k), *projection(2 * inner, width), *projection(width, inner)]


def _case(name: str, rank: int = 0, like_gpt_oss: bool = False, sparse: bool = False) -> Case:
    gate, inputs = _CLAMPED if like_gpt_oss else SWIGLU, partial(_inputs, rank=rank, like_gpt_oss=like_gpt_oss)
    # A quarter of Qwen3's experts, so that float64 fits beside them.
    return Case(name, partial(_ours, gate, sparse), partial(_eager, gate), inputs, _AWKWARD, (4096, 32, 8, 2048, 768))


CASES = [
    _case("experts"),
    _case("expert_lora", rank=16),
    _case("experts_clamped", like_gpt_oss=True),
    _case("expert_lora_clamped", rank=20, like_gpt_oss=True),
    *([_case("experts_sparse", sparse=True)] if find_spec("stk") else []),
]
