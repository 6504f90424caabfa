"""Each op beside the eager code that it replaces, for the tests and for scripts/gpu-check."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from op_cases import recurrent
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

import trainboost_fused_ops as fused
from trainboost_fused_ops.ops.divergence import linear_divergence
from trainboost_fused_ops.ops.gated import GELU, SILU, Curve
from trainboost_fused_ops.ops.lora_mlp import lora_mlp
from trainboost_fused_ops.ops.projections import Group, project
from trainboost_fused_ops.ops.sweep import Head
from trainboost_fused_ops.patches import Patcher
from trainboost_kit.contracts.frozen import DenseWeight
from trainboost_kit.kernels.tensors import widen
from trainboost_kit.testing.cases import Case, Maker
from trainboost_kit.testing.models import Patching

_TOKENS, _HIDDEN, _INNER, _VOCAB = 4096, 4096, 14336, 128256  # Llama-3-8B


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    dropout: float


def _liger(name: str) -> Any:
    return getattr(import_module("liger_kernel.transformers.functional"), name)


def _eager_norm(x: Tensor, weight: Tensor, offset: float) -> Tensor:
    normed = widen(x) * torch.rsqrt(widen(x).pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normed * (offset + widen(weight))).to(x.dtype) if offset else weight * normed.to(x.dtype)


def _norm_case(name: str, offset: float, trainable: bool, model_shape: tuple[int, int]) -> Case:
    return Case(
        name,
        partial(fused.rms_norm, offset=offset),
        partial(_eager_norm, offset=offset),
        lambda make, rows, width: (make(rows, width), make(width, grad=trainable)),
        awkward_shapes=[(1, 7), (37, 130), (5, 2051)],
        model_shape=model_shape,
        peer=lambda x, weight: _liger("liger_rms_norm")(x, weight, 1e-6, offset, in_place=False),
    )


def _eager_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        turned = turned * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]
        return torch.cat((turned, rest), -1) if rest.numel() else turned

    return rotate(query), rotate(key)


def _rope_inputs(make: Maker, batch: int, tokens: int, heads: int, width: int, rotated: int) -> tuple[Tensor, ...]:
    query, key = (make(batch, tokens, count, width).transpose(1, 2) for count in (heads, max(1, heads // 4)))
    return query, key, make(batch, tokens, rotated, grad=False), make(batch, tokens, rotated, grad=False)


def _gated_case(name: str, op: Callable[..., Tensor], activation: Callable[[Tensor], Tensor]) -> Case:
    return Case(
        name,
        op,
        lambda gate, up: activation(gate) * up,
        lambda make, rows, width: (make(rows, width, scale=3), make(rows, width)),
        awkward_shapes=[(1, 7), (9, 130), (3, 2051)],
        model_shape=(_TOKENS, _INNER),
        peer=lambda gate, up: _liger(f"liger_{name}")(gate, up),
    )


def _eager_losses(logits: Tensor, labels: Tensor, logit_scale: float = 1, softcap: float | None = None) -> Tensor:
    if softcap is not None:
        logits = softcap * torch.tanh(logits * logit_scale / softcap)
    return functional.cross_entropy(widen(logits), labels, reduction="none")


def _loss_case(name: str, **transform: Any) -> Case:
    return Case(
        name,
        partial(fused.cross_entropy, reduction="none", **transform),
        partial(_eager_losses, **transform),
        lambda make, rows, vocab: (make(rows, vocab, scale=4), make.labels(rows, vocab)),
        awkward_shapes=[(1, 7), (13, 131), (5, 8203)],
        model_shape=(_TOKENS, _VOCAB),
        peer=None if transform else lambda *args: _liger("liger_cross_entropy")(*args, reduction="none"),
    )


def _head_case(name: str, trainable: bool) -> Case:
    def inputs(make: Maker, rows: int, width: int, vocab: int) -> tuple[Tensor, ...]:
        return make(rows, width), make(vocab, width, scale=3 * width**-0.5, grad=trainable), make.labels(rows, vocab)

    return Case(
        name,
        lambda *args: -fused.linear_log_probs(*args).log_probs.sum(),
        lambda hidden, weight, labels: _eager_losses(functional.linear(hidden, weight), labels).sum(),
        inputs,
        awkward_shapes=[(13, 9, 131), (11, 33, 4111)],
        model_shape=(_TOKENS, _HIDDEN, _VOCAB),
        peer=lambda *args: _liger("liger_fused_linear_cross_entropy")(*args, reduction="sum"),
    )


def _eager_divergence(hidden: Tensor, weight: Tensor, *teacher: Tensor, beta: float) -> Tensor:
    student = (4 * torch.tanh(widen(functional.linear(hidden, weight)) / 4)).log_softmax(-1)
    target = (widen(functional.linear(teacher[0], teacher[1])) * 0.7).log_softmax(-1)
    mixture = {0.0: student, 1.0: target}.get(beta, ((1 - beta) * student.exp() + beta * target.exp()).log())
    shares = (beta, 1 - beta) if 0 < beta < 1 else (1, 1)
    terms = (share * each.exp() * (each - mixture) for share, each in zip(shares, (target, student), strict=True))
    return torch.add(*terms).sum(-1)


def _divergence_case(name: str, beta: float, trainable: bool) -> Case:
    def inputs(make: Maker, rows: int, width: int, vocab: int) -> tuple[Tensor, ...]:
        teacher = make(rows, width, grad=False), make(vocab, width, scale=2 * width**-0.5, grad=False)
        return make(rows, width), make(vocab, width, scale=2 * width**-0.5, grad=trainable), *teacher

    def op(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
        return linear_divergence(hidden, Head(weight, softcap=4.0), teacher[0], Head(teacher[1], scale=0.7), beta)[0]

    shapes = [(3, 9, 131), (5, 33, 4111)]
    return Case(name, op, partial(_eager_divergence, beta=beta), inputs, shapes, (_TOKENS, _HIDDEN, _VOCAB))


def _dropped(x: Tensor, lora_a: Tensor, dropout: float) -> Tensor:
    if not dropout:
        return x.to(lora_a.dtype)
    # From a mask that doesn't depend on the dtype, so that float64 sees the same one.
    return x.to(lora_a.dtype) * functional.dropout(torch.ones_like(x, dtype=torch.float32), dropout).to(lora_a.dtype)


def _eager_lora(x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, dropout: float) -> Tensor:
    return _eager_projection(x, _Projection(weight, None, lora_a, lora_b, 2, dropout))


def _lora_case(name: str, dense: bool, dropout: float, adapter_dtype: torch.dtype | None = None) -> Case:
    def op(x: Tensor, weight: Tensor, *adapter: Tensor) -> Tensor:
        if dense:
            return fused.lora_linear(x, weight, None, adapter[0], adapter[1], 2, dropout=dropout)
        return fused.add_lora(functional.linear(x, weight), x, adapter[0], adapter[1], 2, dropout=dropout)

    def inputs(make: Maker, rows: int, width: int, out: int, rank: int) -> tuple[Tensor, ...]:
        lora_a = make(rank, width, scale=width**-0.5, dtype=adapter_dtype)
        lora_b = make(out, rank, scale=rank**-0.5, dtype=adapter_dtype)
        return make(rows, width), make(out, width, scale=width**-0.5, grad=False), lora_a, lora_b

    return Case(
        name,
        op,
        partial(_eager_lora, dropout=dropout),
        inputs,
        awkward_shapes=[(3, 7, 5, 1), (70, 131, 67, 9), (517, 9, 11, 70), (50, 100, 9, 33)],
        model_shape=(_TOKENS, _HIDDEN, _INNER, 16),
    )


def _layers(make: Maker, sides: Sequence[tuple[int, int]], rank: int, dropout: float) -> list[Tensor]:
    """For each layer: the weight, the bias, A and B. With dropout, the adapters are float32, as PEFT makes them."""
    dtype, tensors = torch.float32 if dropout else None, []
    for inputs, outputs in sides:
        tensors += [make(outputs, inputs, scale=inputs**-0.5, grad=False), make(outputs, grad=False)]
        tensors += [make(rank, inputs, scale=inputs**-0.5, dtype=dtype), make(outputs, rank, scale=0.2, dtype=dtype)]
    return tensors


def _projections(tensors: Sequence[Tensor], dropout: float) -> list[_Projection]:
    """Each has its own scale, so that a mix-up shows."""
    lora_as, lora_bs = ([each.contiguous() for each in tensors[start::4]] for start in (2, 3))
    fields = zip(tensors[::4], tensors[1::4], lora_as, lora_bs, strict=True)
    return [_Projection(*each, 0.5 * (1 + i), dropout) for i, each in enumerate(fields)]


def _grouped(tensors: Sequence[Tensor], dropout: float) -> tuple[Group, tuple[Tensor, ...], tuple[float, ...]]:
    weights, biases, lora_as, lora_bs, scales, dropouts = zip(*_projections(tensors, dropout), strict=True)
    scales = tuple(scale / (1 - dropout) for scale in scales)
    return Group(lora_as, lora_bs, scales, tuple(map(DenseWeight, weights))), biases, dropouts


def _eager_projection(x: Tensor, layer: _Projection) -> Tensor:
    update = functional.linear(functional.linear(_dropped(x, layer.lora_a, layer.dropout), layer.lora_a), layer.lora_b)
    return (functional.linear(x, layer.weight, layer.bias) + update * layer.scale).to(x.dtype)


def _attention_block_case(name: str, dropout: float) -> Case:
    def inputs(make: Maker, rows: int, width: int, key_width: int, rank: int) -> list[Tensor]:
        return [make(rows, width), *_layers(make, [(width, width), *[(width, key_width)] * 2], rank, dropout)]

    return Case(
        name,
        lambda x, *tensors: project(x, *_grouped(tensors, dropout)),
        lambda x, *tensors: [_eager_projection(x, layer) for layer in _projections(tensors, dropout)],
        inputs,
        awkward_shapes=[(3, 7, 5, 2), (70, 131, 67, 9), (33, 20, 150, 40)],
        model_shape=(_TOKENS, _HIDDEN, _HIDDEN // 4, 16),
    )


def _mlp_block_case(name: str, curve: Curve, activation: Callable[[Tensor], Tensor], dropout: float) -> Case:
    def op(x: Tensor, *tensors: Tensor) -> Tensor:
        return lora_mlp(x, *_grouped(tensors, dropout), curve)

    def eager(x: Tensor, *tensors: Tensor) -> Tensor:
        gate, up, down = _projections(tensors, dropout)
        return _eager_projection(activation(_eager_projection(x, gate)) * _eager_projection(x, up), down)

    def inputs(make: Maker, rows: int, width: int, inner: int, rank: int) -> list[Tensor]:
        return [make(rows, width), *_layers(make, [(width, inner), (width, inner), (inner, width)], rank, dropout)]

    shapes = [(5, 7, 9, 2), (70, 37, 131, 9), (33, 20, 50, 40)]
    return Case(name, op, eager, inputs, shapes, model_shape=(_TOKENS, _HIDDEN, _INNER, 16))


CASES = [
    _norm_case("rms_norm", offset=0, trainable=False, model_shape=(_TOKENS, _HIDDEN)),
    _norm_case("rms_norm_trainable", offset=1, trainable=True, model_shape=(_TOKENS, _HIDDEN)),
    _norm_case("rms_norm_per_head", offset=0, trainable=True, model_shape=(_TOKENS * 32, 128)),
    Case(
        "rope",
        lambda query, key, cos, sin: (fused.rope(query, cos, sin), fused.rope(key, cos, sin)),
        _eager_rope,
        _rope_inputs,
        awkward_shapes=[(1, 1, 1, 2, 2), (2, 5, 9, 26, 26), (2, 3, 37, 96, 72)],
        model_shape=(1, _TOKENS, 32, 128, 128),
        peer=lambda *args: _liger("liger_rope")(*args),
    ),
    _gated_case("swiglu", fused.swiglu, functional.silu),
    _gated_case("geglu", fused.geglu, partial(functional.gelu, approximate="tanh")),
    _loss_case("cross_entropy"),
    _loss_case("cross_entropy_capped", logit_scale=0.75, softcap=5.0),
    _head_case("frozen_head", trainable=False),
    _head_case("trainable_head", trainable=True),
    _divergence_case("forward_divergence", beta=0.0, trainable=False),
    _divergence_case("mixed_divergence", beta=0.3, trainable=True),
    _divergence_case("reverse_divergence", beta=1.0, trainable=False),
    _lora_case("lora_linear", dense=True, dropout=0),
    _lora_case("add_lora", dense=False, dropout=0),
    _lora_case("lora_float32_adapter", dense=True, dropout=0, adapter_dtype=torch.float32),
    _lora_case("add_lora_dropout", dense=False, dropout=0.5, adapter_dtype=torch.float32),
    _attention_block_case("qkv_block", dropout=0),
    _attention_block_case("qkv_block_dropout", dropout=0.5),
    _mlp_block_case("mlp_block", SILU, functional.silu, dropout=0),
    _mlp_block_case("mlp_block_dropout", GELU, partial(functional.gelu, approximate="tanh"), dropout=0.5),
    *recurrent.CASES,
]


def _patch(model: PreTrainedModel) -> Callable[[], list[Any]]:
    patcher = Patcher()
    patcher.apply(model)
    return patcher.records


PATCHING: Patching = _patch
