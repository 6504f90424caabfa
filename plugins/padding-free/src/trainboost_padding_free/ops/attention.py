"""Attention within documents, on the best back end for its tensors. The native one keeps no scores. With

    S = softcap tanh(scale Q K^T / softcap)       P = softmax(S)       O = P V

its backward works P out again from each row's log-sum, and then:

    dV = P^T dO       dS = P (dO V^T - rowsum(dO O)) (1 - (S / softcap)^2) scale       dQ = dS K       dK = dS^T Q
"""

from typing import Any

import torch
from torch import Tensor

from trainboost.kit import backends
from trainboost.kit.ops import custom_op, product_dtype
from trainboost_padding_free import native
from trainboost_padding_free.layout import Spans
from trainboost_padding_free.ops.flash import find_flash
from trainboost_padding_free.ops.reference import Settings, per_document


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings) -> tuple[Tensor, str]:
    """Takes `[tokens, heads, width]`, and gives the same with the name of the back end that ran."""
    if (len(query), len(key), len(value)) != (sum(spans.query_lengths), *[sum(spans.key_lengths)] * 2):
        raise ValueError("The documents' lengths must add up to the number of queries, and of keys and values.")
    dtype = product_dtype(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    is_regular = key.shape == value.shape and key.shape[2] == query.shape[2] and query.shape[1] % key.shape[1] == 0
    if is_regular and has_native(query.device, dtype) and settings.sinks is None and not settings.dropout:
        options = settings.window, settings.scale, settings.softcap
        return _document_attention(query, key, value, spans.starts(query.device, torch.long), *options)[0], "native"
    if is_regular and _may_flash(query.device) and (flash := find_flash(query, key, settings)):
        return flash[1](query, key, value, spans, settings), flash[0]
    return per_document(query, key, value, spans, settings), "reference"


def has_native(device: torch.device, dtype: torch.dtype) -> bool:
    return not backends.runs_triton(device) and backends.runs_native(native.LIBRARY, device, {dtype})


def _may_flash(device: torch.device) -> bool:
    return device.type == "cuda" and backends.forced_backend() != "reference"


@custom_op
def _document_attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    return native.attention_forward(query, key, value, starts, window, scale, softcap)


@_document_attention.register_fake
def _(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2])


@custom_op
def _document_attention_backward(
    grad: Tensor,
    out: Tensor,
    log_total: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return native.attention_backward(grad, out, log_total, query, key, value, starts, window, scale, softcap)


@_document_attention_backward.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in args[3:6])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]


def _gradient(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_document_attention_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


_document_attention.register_autograd(_gradient, setup_context=_setup)
