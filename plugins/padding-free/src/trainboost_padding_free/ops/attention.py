"""Attention within documents, on the best back end for its tensors. None of them keeps its scores. With

    S = softcap tanh(scale Q K^T / softcap)       P = softmax(S)       O = P V

the backward pass works P out again from each row's log-sum, and then:

    dV = P^T dO       dS = P (dO V^T - rowsum(dO O)) (1 - (S / softcap)^2) scale       dQ = dS K       dK = dS^T Q
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainboost_kit.contracts.recomputation import is_remembering, remembered
from trainboost_kit.kernels.ops import product_dtype, widen
from trainboost_kit.patching.patches import is_plain_tensor
from trainboost_padding_free.ops import choice, own
from trainboost_padding_free.ops.backend import Backend, Kind
from trainboost_padding_free.ops.flash import WITH_DROPOUT
from trainboost_padding_free.ops.own import has_native
from trainboost_padding_free.ops.reference import per_document
from trainboost_padding_free.settings import Settings
from trainboost_padding_free.spans import Spans

__all__ = ["attend", "attend_by_head", "has_native", "name_of"]

MOST_MASKED_KEYS = 1024
"""In a longer document, nothing may grow with the square of its length."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings, backend: str | None = None
) -> tuple[Tensor, str]:
    """Takes `[tokens, heads, width]`, and gives the same with the name of the back end that ran.

    `backend` asks for one by name. Compiled code chooses only when it runs, and gives no name.
    """
    out, chosen = attend_by_head(_by_head(query), _by_head(key), _by_head(value), spans, settings, backend)
    return out.squeeze(0), "" if chosen is None else name_of(chosen)


def attend_by_head(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, settings: Settings, name: str | None = None
) -> tuple[Tensor, Backend | None]:
    """The same in transformers' shapes: from `[1, heads, tokens, width]` to `[1, tokens, heads, width]`."""
    dtype = product_dtype(value)
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if torch.compiler.is_compiling():
        seed = torch.randint(1 << 62, (1,), device="cpu") if settings.dropout else None
        options = settings.scale, settings.window, settings.softcap, float(settings.dropout), name
        return _CompiledAttention.apply(query, key, value, settings.sinks, spans.host_table, seed, *options), None
    (batch, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    _check_shapes(batch == 1 and key.shape == (1, key_heads, keys, width), queries, keys, spans)
    backend = _backend(query, (heads, key_heads, width, value_width), spans, settings, name)
    # Autograd through the reference would keep each document's copy of its prefix, and any masks and scores.
    is_long = spans.most_keys > MOST_MASKED_KEYS or is_remembering()
    if backend is own.REFERENCE and is_long and settings.dropout:
        settings = replace(settings, seed=int(torch.randint(1 << 62, (), device="cpu")))
        return _Attention.apply(query, key, value, settings.sinks, spans, settings, backend), backend
    if (backend is not own.REFERENCE or spans.is_mostly_shared or is_long) and not settings.dropout:
        return _Attention.apply(query, key, value, settings.sinks, spans, settings, backend), backend
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if backend is own.REFERENCE:
        return per_document(query, key, value, spans, settings)[None], backend
    return WITH_DROPOUT[backend.name](query, spans.gather(key), spans.gather(value), spans, settings)[None], backend


def name_of(backend: Backend) -> str:
    """After it ran: a Triton kernel that fails its check hands over to its reference."""
    return own.FORWARD.last_backend if backend is own.TRITON else backend.name


def _check_shapes(heads_match: bool, queries: int, keys: int, spans: Spans) -> None:
    if queries != spans.queries or keys != spans.key_rows:
        raise ValueError("The documents' lengths must add up to the number of queries, and of keys and values.")
    if not heads_match:
        raise ValueError("Keys must be as wide as the queries, and as many as the values.")


def _backend(query: Tensor, sizes: tuple[int, ...], spans: Spans, settings: Settings, name: str | None) -> Backend:
    options = settings.window, settings.softcap is not None, settings.sinks is not None, settings.dropout > 0
    kind = Kind._make((query.device, query.dtype, *sizes, *options))
    if (sinks := settings.sinks) is not None and (sinks.numel(), sinks.device) != (kind.heads, kind.device):
        raise ValueError("There must be one sink for each head, on the queries' device.")
    # Kernels take a row's largest product for its largest score, and read the sinks' memory.
    if settings.scale <= 0 or not (sinks is None or (is_plain_tensor(sinks) and sinks.stride() == (1,))):
        name = own.REFERENCE.name
    backend = spans.ran[kind] = choice.choose(kind, spans) if name is None else choice.named(name, kind, spans)
    return backend


def _packed(x: Tensor) -> Tensor:
    """Each token's heads side by side, and aligned for wide loads. Tokens may lie further apart."""
    token_stride, head_stride, stride = x.stride()
    if stride == 1 and head_stride == x.shape[2] and (token_stride | int(x.storage_offset())) % 8 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()


def _by_token(x: Tensor) -> Tensor:
    return _packed(x.squeeze(0).transpose(0, 1))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _gradients(backend: Backend, grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_query, grad_key, grad_value = backend.backward(_packed(grad.contiguous()), *arguments)
    if (spans := arguments[-2]).shares_keys and backend is not own.NATIVE:  # that one has summed them
        grad_key, grad_value = own.sum_copies(grad_key, grad_value, spans)
    return grad_query, grad_key, grad_value


def _sink_gradient(grad: Tensor, out: Tensor, log_total: Tensor, sinks: Tensor) -> Tensor:
    """dS for a key whose value is zero."""
    weights = (widen(sinks).view(-1, 1) - log_total.view(out.shape[1], -1)).exp()
    return -(weights * (widen(grad) * out).sum(2).T).sum(1).to(sinks.dtype).view_as(sinks)


class _Attention(torch.autograd.Function):
    """It changes the shapes too, since each view outside it would be one more node of the graph."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *others: Any) -> Tensor:
        spans, settings, backend = ctx.others = others
        inputs = _by_token(query), _by_token(key), _by_token(value)
        out, log_total = remembered(partial(backend.forward, *inputs, spans, settings))
        ctx.save_for_backward(sinks, out, log_total, *inputs)
        return out.unsqueeze(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (spans, settings, backend), (sinks, *saved), grad = ctx.others, ctx.saved_tensors, grad.squeeze(0)
        grad_sinks = _sink_gradient(grad, saved[0], saved[1], sinks) if ctx.needs_input_grad[3] else None
        return *map(_by_head, _gradients(backend, grad, *saved, spans, settings)), grad_sinks, None, None, None


class _CompiledAttention(torch.autograd.Function):
    """Sees a batch only as its table, so the graph holds no length and no choice of back end."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        tensors = *(x.squeeze(0).transpose(0, 1) for x in (query, key, value)), *others[:3]
        out, log_total = torch.ops.trainboost.document_attention(*tensors, *others[3:])
        ctx.save_for_backward(out, log_total, *tensors)
        ctx.options = others[3:]
        return out.unsqueeze(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, grad = ctx.saved_tensors, grad.squeeze(0)
        gradients = torch.ops.trainboost.document_attention_backward(grad, *saved, *ctx.options)
        grad_sinks = _sink_gradient(grad, saved[0], saved[1], saved[5]) if ctx.needs_input_grad[3] else None
        return *(_by_head(each) for each in gradients), grad_sinks, *[None] * 7


def _unpack(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Backend, tuple[Any, ...]]:
    sinks, table, seed, scale, window, softcap, dropout, name = others
    spans, settings = (
        Spans.of(table),
        Settings(scale, window, softcap, sinks, dropout, 0 if seed is None else int(seed)),
    )
    (queries, heads, width), (keys, key_heads, value_width) = query.shape, value.shape
    _check_shapes(key.shape == (keys, key_heads, width), queries, keys, spans)
    name = own.REFERENCE.name if dropout else name  # only it can draw its dropout again from a seed
    backend = _backend(query, (heads, key_heads, width, value_width), spans, settings, name)
    return backend, (_packed(query), _packed(key), _packed(value), spans, settings)


def _forward_op(*inputs: Any) -> tuple[Tensor, Tensor]:
    backend, arguments = _unpack(*inputs)
    return backend.forward(*arguments)


def _backward_op(grad: Tensor, out: Tensor, log_total: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    backend, arguments = _unpack(*inputs)
    return tuple(each.contiguous() for each in _gradients(backend, grad, out.contiguous(), log_total, *arguments))


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(tokens, heads, value.shape[2]), query.new_empty(heads * tokens, dtype=wide)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[3:6])


def _define(name: str, schema: str, function: Any, fake: Any) -> None:
    # A launch's size comes from the host's table, so torch.compile must not replay it for another batch.
    torch.library.define(name, schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, fake)


_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor table, Tensor? seed, "
    "float scale, int? window, float? softcap, float dropout, str? backend"
)
_define("trainboost::document_attention", f"({_INPUTS}) -> (Tensor, Tensor)", _forward_op, _fake_forward)
_define(
    "trainboost::document_attention_backward",
    f"(Tensor grad, Tensor out, Tensor log_total, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
    _backward_op,
    _fake_backward,
)
